"""A certificate: its file, its words and its arithmetic."""
