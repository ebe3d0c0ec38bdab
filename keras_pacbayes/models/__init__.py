"""The stochastic model, and what it remembers about its prior."""
