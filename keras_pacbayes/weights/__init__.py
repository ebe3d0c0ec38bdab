"""The prior and the posterior over a layer's weights."""
