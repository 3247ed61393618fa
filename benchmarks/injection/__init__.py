"""Injected faults and healthy variations of small models, each with the expected result of `compare`."""
