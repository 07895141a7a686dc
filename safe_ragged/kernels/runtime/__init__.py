"""How a kernel is launched, and how a call is repeated with little host time.

A launcher allocates with `empty` and launches with `launch`. `replayed` runs it once on stand-ins for its tensors,
whose sizes are `Symbol`s, and from then on calls Triton's C launcher for every size that takes the same branches.
"""

from .descriptors import Descriptor, is_aligned, ragged_descriptor, suits_tma, whole_descriptor
from .device import hardware
from .launching import as_constants, cdiv, empty, launch, power_of_two, strides
from .replay import replayed

__all__ = [
    "Descriptor",
    "as_constants",
    "cdiv",
    "empty",
    "hardware",
    "is_aligned",
    "launch",
    "power_of_two",
    "ragged_descriptor",
    "replayed",
    "strides",
    "suits_tma",
    "whole_descriptor",
]
