"""Plumbing that knows nothing of models: argument checks, text, files and seeds."""
