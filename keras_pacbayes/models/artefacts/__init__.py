"""Models from outside Keras, which can only be run."""
