"""The stages of each command, from input files to published outputs, run on an `Executor`."""
