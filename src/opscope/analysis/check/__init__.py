"""Check each operator of one run against a float64 rerun, without a reference run."""
