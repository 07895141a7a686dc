"""The ragged matmul on sorted rows, the gradient of its weights, and their tiles."""
