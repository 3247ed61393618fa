"""The ports. Each converts the weights of a reference, and applies the rewrites and the fault of a `Variant`."""
