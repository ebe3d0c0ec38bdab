"""From a network and data to a certificate in one call."""
