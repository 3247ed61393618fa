"""Scan tensors on their accelerator, and fetch the results without synchronizing it."""
