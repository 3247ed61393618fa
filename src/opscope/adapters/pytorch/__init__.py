"""The PyTorch adapter, which records at the level of ATen operators."""
