"""Predict the relative error that floating-point rounding alone causes in each value."""
