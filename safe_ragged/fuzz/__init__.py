"""The property-based comparison of the expert layer with a plain loop, for `safe-ragged check` and the tests."""
