"""The matmuls in plain Triton, for every GPU and format."""
