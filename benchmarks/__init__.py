"""Timings beside the peers, on a GPU: `python -m benchmarks --help`."""
