"""The reader for msprobe dumps of PyTorch and MindSpore programs."""
