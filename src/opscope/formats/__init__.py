"""Readers and writers for the dump formats of other tools. Nothing in this package imports a framework."""
