"""Volumes and speeds by edge, and origin-destination flows."""
