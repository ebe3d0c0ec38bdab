"""Proved bounds, the checks behind them, and the estimates that are not proved."""
