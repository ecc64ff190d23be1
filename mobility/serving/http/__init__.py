"""The FastAPI application, its access control, and the codecs of request and response bodies."""
