"""The in-memory dataflow graph of one step of a run, and distances between its values."""
