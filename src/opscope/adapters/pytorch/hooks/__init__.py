"""Hooks for events that the dispatch mode does not receive: steps, host reads, threads, workers and compiled graphs."""
