"""Models implemented in both PyTorch and MindSpore, with faults that can be injected into either."""
