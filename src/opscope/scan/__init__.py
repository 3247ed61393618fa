"""Compute a tensor's statistics, hash and sketch in one pass.

`record_format` and `cpu_scanner` can be imported without loading Numba.
"""
