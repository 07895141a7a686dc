"""Replayed calls beside ordinary ones."""

import contextlib
from unittest import mock

import torch

from safe_ragged._core import torch_private
from safe_ragged.kernels.runtime import device, replay
from tests.support.direct import direct_launches


def watching_replays(kernels, monkeypatch):
    """Start without plans, and list the plan of each replay."""
    played, write_plan = [], replay.write_plan

    def watched(*arguments):
        plan = write_plan(*arguments)
        return lambda *sizes: (run := plan(*sizes)) and (lambda *where: played.append(plan) or run(*where))

    for name, value in (("_plans", {}), ("_runs", {}), ("write_plan", watched)):
        monkeypatch.setattr(replay, name, value)
    monkeypatch.setattr(torch_private, "shortcuts", True)
    if kernels.log:  # Hopper's tiles, which have descriptors
        monkeypatch.setattr(device, "_describe", lambda where: device.Hardware("sm90", 4, False))
    with direct_launches() if kernels.log else contextlib.nullcontext():
        yield played


def never_replayed(function, *arguments):
    with mock.patch.object(torch_private, "shortcuts", False):
        return function(*arguments)


def assert_same_bits(function, *arguments):
    torch.testing.assert_close(function(*arguments), never_replayed(function, *arguments), rtol=0, atol=0)
