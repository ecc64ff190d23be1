"""The `Executor` on Ray, and the Ray session."""
