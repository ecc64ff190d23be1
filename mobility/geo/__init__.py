"""Geodesy, map projection, datums and the spatial index."""
