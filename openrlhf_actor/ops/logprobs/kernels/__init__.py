"""Triton kernels. `reference.py`, one folder up, says in PyTorch what each computes."""
