"""From a predictor and rows to a result. None of it needs Keras."""
