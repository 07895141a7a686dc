"""Opening what a release stored, and holding it against what that release computed."""

import torch
from torch.export.passes import move_to_device_pass


def load_program(path, device):
    return move_to_device_pass(torch.export.load(path), device).module()


def assert_as_released(now, then):
    """`now` has each value of `then`, a tensor or nested dicts and lists of them.

    Integers are exact. float32 sums may round in another order, which errs by a share of the largest value.
    """
    if isinstance(then, dict):
        for key in then:
            assert_as_released(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_as_released(*pair)
    else:
        tolerance = 1e-5 * then.abs().max().item() if then.is_floating_point() else 0
        torch.testing.assert_close(now.cpu(), then, rtol=0, atol=tolerance)
