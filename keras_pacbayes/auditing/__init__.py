"""The one audit behind every guarantee: all that software can check of what it assumes."""
