"""Readers of line layers: GIS files, GeoDataFrames, graphs and Overture segments."""
