"""What all other parts build on: checks, limits, shared layouts, gates, and the private names of PyTorch."""
