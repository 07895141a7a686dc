"""The property-based test of the expert layer. `python -m tests.fuzz --help` tells how to run it for longer."""
