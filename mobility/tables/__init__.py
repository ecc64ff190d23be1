"""Schemas, reading, validation and atomic writing."""
