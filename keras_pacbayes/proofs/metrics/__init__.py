"""Bounds on a classifier's metrics, as functions of rates within subsets of the rows."""
