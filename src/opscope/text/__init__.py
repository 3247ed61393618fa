"""Text formatting and output utilities. Every layer may import this package."""
