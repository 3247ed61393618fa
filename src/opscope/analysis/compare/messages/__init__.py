"""User-visible text that describes the findings of a comparison."""
