"""Scores driven routes against the likeliest ones."""
