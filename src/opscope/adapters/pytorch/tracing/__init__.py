"""The dispatch mode that records ATen operators, and its resolution of calls, tensors, scopes and names."""
