"""Attribute differences to operators, by separating the error that an operator adds from the error that it inherits."""
