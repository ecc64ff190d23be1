"""The `mobility` command."""
