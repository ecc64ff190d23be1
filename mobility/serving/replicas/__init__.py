"""The Ray Serve deployments, the model registry that they poll, and their metrics."""
