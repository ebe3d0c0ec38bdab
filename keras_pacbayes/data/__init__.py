"""Counting rows, recognising them without keeping them, and splitting."""
