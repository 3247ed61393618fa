"""Render results as terminal text. Text from a run is never interpreted as markup or control codes."""
