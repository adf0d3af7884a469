"""Each stage timed beside its strongest alternative. Run `python -m benchmarks --help`."""
