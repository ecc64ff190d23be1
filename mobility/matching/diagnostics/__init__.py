"""Confidence, map conflicts and run summaries."""
