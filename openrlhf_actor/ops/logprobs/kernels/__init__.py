"""Triton kernels. `twins.py`, one folder up, says in PyTorch what each computes."""
