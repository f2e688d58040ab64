"""What is installed into a transformers model."""
