"""The `Executor` interface, against which commands and training are written, and its in-process implementation."""
