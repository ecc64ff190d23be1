"""Correspondences between two versions of a road network."""
