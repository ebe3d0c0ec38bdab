"""Proofs from rows that the predictor has never seen."""
