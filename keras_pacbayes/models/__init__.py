"""Converting a Keras model, and what the converted model remembers about its prior."""
