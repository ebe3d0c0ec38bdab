"""Using a stochastic model on inputs that have no labels."""
