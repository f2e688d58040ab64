"""Causal attention over the segments of a packed batch."""
