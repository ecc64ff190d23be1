"""Training of route models. Only this subpackage of `routes` imports torch."""
