"""Count-based candidate generation and the ranker."""
