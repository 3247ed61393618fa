"""Analyses of stored runs: NaN search, comparison, accuracy check, replay and watchpoints."""
