"""The operators, `torch.ops.safe_ragged`, and the back ends that do their work. They take checked arguments."""
