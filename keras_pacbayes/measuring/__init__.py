"""Measuring a predictor on rows: exactly, or by Monte Carlo."""
