"""Attribute differing results to an operator between the last values that agree and the first that do not."""
