"""Compare a graph runtime's run with another run. Their operators may be unrelated, so values are matched instead."""
