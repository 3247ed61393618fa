"""Distances between tensors, from their elements or their scans, and the local error of an operator."""
