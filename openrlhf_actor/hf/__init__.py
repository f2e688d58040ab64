"""Reads a transformers model: what wraps it, what it is made of, and copies of its structure."""
