"""Compare the data-parallel replicas of one run with one another."""
