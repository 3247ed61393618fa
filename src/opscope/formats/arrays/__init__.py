"""Readers and writers for plain array files: .npy, .npz, .safetensors and CSV."""
