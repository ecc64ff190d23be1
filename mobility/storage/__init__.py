"""Paths and URIs, atomic outputs, leases, the step cache and the model format."""
