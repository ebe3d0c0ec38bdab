"""The calls that issue, verify and export certificates."""
