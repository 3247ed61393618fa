"""`compare` for a script or a function, with and without torch.compile."""
