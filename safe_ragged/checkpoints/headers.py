"""The names, shapes and dtypes of a file's tensors, without their values."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors itself
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"


def header_of(tensor: Tensor) -> Header:
    return Header(tuple(tensor.shape), tensor.dtype)


def _header(key: str, shape: list[int], dtype: str) -> Header:
    if dtype not in _DTYPES:
        raise ValueError(f"{key}: expected a dtype that PyTorch has, got {dtype}")
    if dtype == "F4":  # the file counts codes, and PyTorch bytes
        shape = [*shape[:-1], shape[-1] // 2]
    return Header(tuple(shape), _DTYPES[dtype])


def read_headers(path: str | os.PathLike[str]) -> dict[str, Header]:
    """Those of a safetensors file, which starts with the length of a JSON table, and that table."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            table = json.loads(file.read(length if length <= _MAX_HEADER_BYTES else 0))
            entries = {key: entry for key, entry in table.items() if key != "__metadata__"}
            end = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
            fields = {key: (list(map(int, entry["shape"])), str(entry["dtype"])) for key, entry in entries.items()}
        except (ValueError, AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"{path}: expected a safetensors file, got one that starts with no header") from error
    if (size := os.path.getsize(path)) < end:
        raise ValueError(f"{path}: expected {end} bytes, as its header says, got {size}. Download it again.")
    return {key: _header(key, *pair) for key, pair in fields.items()}
