"""The `keras-pacbayes` command."""
