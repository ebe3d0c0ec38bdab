"""The ways of predicting that a guarantee can cover."""
