"""Most likely routes: NeuroMLR, learned costs, search and metrics."""
