"""Route search: end-edge candidates and their selection, turn scoring, and the search algorithms."""
