"""The HTTP API on Ray Serve. Only `replicas` and `server` import Ray."""
