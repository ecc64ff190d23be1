"""Simulated cities and trips."""
