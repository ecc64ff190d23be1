"""The sequence scorer: a GRU over a trip's stays, with a pointer to the items that it has visited."""
