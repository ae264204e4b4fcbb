"""The benchmark. Run it from the repository's root with `python -m benchmarks`."""
