"""Verdicts of imported checks against those of the real promptfoo and Inspect."""
