"""Making a stochastic model from a Keras one."""
