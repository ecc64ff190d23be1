"""Keeps a route model, and stored routes, in step with new maps and new trips."""
