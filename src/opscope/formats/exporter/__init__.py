"""The format-independent parts of exporting a run in another tool's format."""
