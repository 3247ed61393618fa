"""Helpers, models and mock services that several test modules share."""
