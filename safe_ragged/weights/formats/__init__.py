"""The ways to store matrices, one file for each, and the text that names one. `kernels.formats` has their decoders."""

import functools

import torch

from .base import WHOLE_ROW, Format
from .codes import E4M3_MAX
from .fp8 import FP8
from .int4 import Int4
from .int8 import Int8
from .mxfp4 import MXFP4
from .nvfp4 import NVFP4
from .rows import round_rows

__all__ = ["DENSE", "E4M3_MAX", "FORMATS", "WHOLE_ROW", "Format", "format_for", "round_rows", "write_scheme"]

DENSE = Format()
FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (MXFP4, NVFP4, FP8, Int4, Int8)}


def write_scheme(name: str, block: tuple[int, int], input_block: int = 0, input_power_of_two: bool = False) -> str:
    """Such as "fp8 128x128", or with rounded rows "fp8 128x128 e4m3 128 e8m0" and "int4 1x32 e4m3 token"."""
    columns = "token" if input_block == WHOLE_ROW else input_block
    rows = f" e4m3 {columns}" + (" e8m0" if input_power_of_two else "") if input_block else ""
    return f"{name} {block[0]}x{block[1]}{rows}"


def _read_scheme(scheme: str) -> Format:
    """A scheme may come from a file, and a kernel that relies on its format's block would read past the scales."""
    name, _, rest = scheme.partition(" ")
    words = rest.replace("x", " ").replace("e4m3 token", f"e4m3 {WHOLE_ROW}").split(" ")
    sizes = [int(word) for word in words if word.isdecimal()]
    if name in FORMATS and len(sizes) >= 2 and min(sizes) > 0:
        block, input_block, power_of_two = (sizes[0], sizes[1]), sizes[2] if sizes[2:] else 0, scheme.endswith("e8m0")
        format = FORMATS[name](scheme, block, input_block, power_of_two)
        takes_rows = not input_block or "quantize_input" in format.options
        if format.is_valid() and takes_rows and scheme == write_scheme(name, block, input_block, power_of_two):
            return format
    raise ValueError(f"scheme: expected one that a constructor of QuantizedWeights writes, got {scheme!r}")


_read_scheme_once = functools.cache(_read_scheme)


def format_for(scheme: str) -> Format:
    """The packed format of that scheme. Dynamo warns of a cache, and an operator looks its format up again."""
    return _read_scheme(scheme) if torch.compiler.is_dynamo_compiling() else _read_scheme_once(scheme)
