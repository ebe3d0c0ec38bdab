"""Reading users' data, recognising rows without keeping them, and splitting."""
