"""The road graph and the costs that the decoder searches."""
