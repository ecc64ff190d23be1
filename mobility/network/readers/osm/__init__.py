"""The OpenStreetMap reader."""
