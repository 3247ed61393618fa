"""Verify findings with stored tensor elements: exact differences and operator reruns."""
