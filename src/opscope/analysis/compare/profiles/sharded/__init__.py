"""Compare a run that is sharded across several ranks with a single-process run."""
