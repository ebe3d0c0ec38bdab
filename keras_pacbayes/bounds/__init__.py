"""The mathematics: pure functions that import neither Keras nor TensorFlow."""
