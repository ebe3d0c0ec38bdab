"""Certified metrics: their file, their words and their arithmetic."""
