"""Decide the verdict from the results of two runs. This stage uses the alignment, and not the attribution findings."""
