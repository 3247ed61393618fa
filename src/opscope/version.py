"""The release number, in a module that every layer may import."""

__version__ = "0.5.0"
