"""Synchronous handlers that answer a batch of requests from a model. They depend on neither Ray nor ASGI."""
