"""Kernels that run outside PyTorch's dispatcher."""
