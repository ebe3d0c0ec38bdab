"""What a model needs where it was made from a keras-hub Task."""
