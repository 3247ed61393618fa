"""Read and write runs on disk. No other package depends on the file format, which docs/run-format.md describes."""
