"""The framework-independent types that adapters implement and exchange with the layers above them."""
