"""Recovers routes from GPS fixes."""
