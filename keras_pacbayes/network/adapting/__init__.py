"""A frozen network with trainable updates beside some of its layers."""
