"""Compare two runs step by step: build graphs, align them, attribute differences to operators and decide a verdict."""
