"""From rows of a GPS table to cleaned trips and their observations."""
