"""Dijkstra and contraction hierarchies on the turn graph."""
