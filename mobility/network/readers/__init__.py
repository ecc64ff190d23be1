"""Readers that build a network from files and in-memory objects."""
