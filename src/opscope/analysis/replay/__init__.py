"""Rerun a recorded operator, and export it as a standalone reproducer."""
