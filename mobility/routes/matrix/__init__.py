"""Matrices of travel times and lengths, along the cheapest paths and without building routes."""
