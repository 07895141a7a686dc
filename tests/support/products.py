"""Watch which kernel and tile each product takes, and give it another tile."""

import contextlib
from typing import NamedTuple
from unittest import mock

from safe_ragged._ops import backend
from safe_ragged.kernels.gates import pairing_of
from safe_ragged.kernels.gemm import select
from safe_ragged.kernels.runtime import device, launching, replay

HOPPER = device.Hardware("sm90", 132, True)


class Product(NamedTuple):
    kernel: str
    tiles: tuple
    choices: list
    depth: int | None
    """The length of its sum. That of the matrices' gradient is each slice's size, and stands here as None."""
    features: set
    """What else makes a kernel take other code."""


def _features(problem):
    projection, format = problem.projection, problem.projection.format
    return {
        (format.name, projection.extra is not None, problem.out_dtype),
        (format.name, min(format.input_block, 129)),
        (pairing_of(problem.gate), problem.gate is not None, problem.save),
        ("LoRA", problem.update is not None, problem.addends is not None),
        ("bias", projection.bias is not None),
        ("pair", projection.linear is not None),
    }


@contextlib.contextmanager
def on_hardware(hardware):
    """Choose kernels and tiles as for that hardware, from a start without plans. None stands for the real one."""
    with (
        mock.patch.object(device, "_describe", (lambda where: hardware) if hardware else device._describe),
        mock.patch.multiple(replay, _plans={}, _runs={}),
    ):
        yield


@contextlib.contextmanager
def watching(tiles=()):
    """Yield a list of the products that are planned. The first ones take these `tiles`, in turn."""
    products = []

    def watched(kernel):
        def launch(problem, its_tiles):
            choices = sorted(kernel.choices(problem))
            assert its_tiles in choices, f"{kernel.name} does not list its tiles {its_tiles}"
            its_tiles = tiles[len(products)] if len(products) < len(tiles) else its_tiles
            depth = None if problem.grad else problem.n_in
            products.append(Product(kernel.name, its_tiles, choices, depth, _features(problem)))
            return kernel.launch(problem, its_tiles)

        return kernel._replace(launch=launch)

    with mock.patch.object(select, "KERNELS", tuple(map(watched, select.KERNELS))):
        yield products


@contextlib.contextmanager
def planning(hardware=HOPPER):
    """As `watching`, for tensors on the CPU. No kernel is compiled or run, so results are whatever memory holds."""
    with (
        on_hardware(hardware),
        mock.patch.object(backend, "_forced", "triton"),
        mock.patch.object(launching, "_compile_and_run", lambda *arguments: None),
        watching() as products,
    ):
        yield products


def kernels_for(function, *arguments, **options):
    """The name of the kernel that each product of the call takes on Hopper."""
    with planning() as products:
        function(*arguments, **options)
    return [product.kernel for product in products]
