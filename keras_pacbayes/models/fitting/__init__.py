"""What a stochastic model adds to the `compile` and `fit` of Keras."""
