"""`certify_metrics`, and what only it needs."""
