"""Operator descriptors: build one from a run, read one from a file, and convert to and from Ascend's TBE JSON."""
