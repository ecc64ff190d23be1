"""The road network, its turn graph and its spatial index."""
