"""The conventional `nn.Module` implementation of each architecture."""
