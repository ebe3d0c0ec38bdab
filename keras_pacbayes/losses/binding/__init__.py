"""Binding a user's `loss=` to the outputs of a model."""
