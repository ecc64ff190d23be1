"""The route and match services of OSRM's HTTP API."""
