"""The hidden Markov model: decoding, and the construction of routes from decoded states."""
