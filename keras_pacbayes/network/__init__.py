"""Any Keras network: its layers, inputs and outputs, and running it with other weights."""
