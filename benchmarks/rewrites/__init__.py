"""Pairs of two implementations of one model, healthy or with one planted fault, with the expected culprit."""
