"""Check each `torch.compile` graph against eager execution, and locate the miscompiled operators."""
