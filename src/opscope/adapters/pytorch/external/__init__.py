"""Kernels that run outside the dispatcher: compiled extensions, Triton, and code that receives a raw pointer."""
