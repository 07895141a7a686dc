"""From the options of a constructor to the scheme that spells them."""

from typing import Literal

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._core.checks import check_count, check_tensor
from .._core.limits import MAX_ROWS
from .formats import FORMATS, WHOLE_ROW, write_scheme

InputRounding = bool | Literal["e8m0", "token"]


def constant_size(name: str, value: int) -> int:
    """A size that a scheme spells out, and so a constant of the graph."""
    return int(guard_scalar(check_count(name, value, 1, MAX_ROWS)))


def check_block(block: object) -> tuple[int, int]:
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise TypeError(f"block: expected a pair of sizes, (outputs, inputs), got {block!r}")
    return constant_size("block[0]", block[0]), constant_size("block[1]", block[1])


def scheme_for(name: str, block: tuple[int, int], quantize_input: InputRounding) -> str:
    if not isinstance(quantize_input, bool) and quantize_input not in ("e8m0", "token"):
        raise ValueError(f"quantize_input: expected False, True, 'e8m0' or 'token', got {quantize_input!r}")
    block = check_block(block)
    input_block = WHOLE_ROW if quantize_input == "token" else FORMATS[name].input_block_for(block)
    return write_scheme(name, block, input_block if quantize_input else 0, quantize_input == "e8m0")


def grouped_scheme(name: str, values_name: str, values: Tensor, scales: Tensor, quantize_input: InputRounding) -> str:
    """For a format whose scales, `[experts, out, groups]`, tell the size of its groups."""
    kind = FORMATS[name]
    check_tensor(values_name, values, ("experts", "out", "packed in"), (kind.value_dtype,))
    check_tensor("scales", scales, ("experts", "out", "groups"), kind.scale_dtypes)
    n_in, n_groups = values.shape[2] * kind.per_value, scales.shape[2]
    if n_groups == 0 or n_in == 0 or values.shape[2] % n_groups != 0:
        whole = f" of a multiple of {kind.per_value}" if kind.per_value > 1 else ""
        raise ValueError(f"scales: expected equal groups{whole} of the {n_in} inputs, got {n_groups}")
    return scheme_for(name, (1, n_in // n_groups), quantize_input)
