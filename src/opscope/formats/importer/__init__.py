"""The format-independent parts of opening or importing another tool's dump as a run."""
