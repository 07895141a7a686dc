"""The matmuls. A `Problem` describes one product, and `run` gives it to the first of `KERNELS` that takes it."""

from .problem import Problem, Result, Rows, Sorted, Unsorted, Update
from .select import KERNELS, choose, choose_grouping, run

__all__ = [
    "KERNELS",
    "Problem",
    "Result",
    "Rows",
    "Sorted",
    "Unsorted",
    "Update",
    "choose",
    "choose_grouping",
    "run",
]
