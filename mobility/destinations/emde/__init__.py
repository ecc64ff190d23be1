"""EMDE: Cleora embeddings, item codes, sketches, and the networks that predict the next item's sketch."""
