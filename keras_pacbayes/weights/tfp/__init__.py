"""Priors and posteriors from TensorFlow Probability, and views of ours as its distributions."""
