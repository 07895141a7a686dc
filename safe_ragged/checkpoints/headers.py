"""The names, shapes and dtypes of a file's tensors, and their values when they are asked for."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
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

    def transposed(self) -> Header:
        """If it has three dimensions, with the last two swapped."""
        return Header((self.shape[0], *self.shape[:0:-1]), self.dtype) if len(self.shape) == 3 else self

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"


def header_of(tensor: Tensor) -> Header:
    return Header(tuple(tensor.shape), tensor.dtype)


def parse_header(key: str, shape: Sequence[int], dtype: str) -> Header:
    """From an entry of a safetensors file."""
    if dtype not in _DTYPES:
        raise ValueError(f"{key}: expected a dtype that PyTorch has, got {dtype}")
    if dtype == "F4":  # the file counts codes, and PyTorch bytes
        shape = [*shape[:-1], shape[-1] // 2]
    return Header(tuple(shape), _DTYPES[dtype])


@dataclass(frozen=True)
class FileTensor:
    """A tensor in a file. It is read, since mapped pages would stay in the process's memory beside their copy."""

    path: str | os.PathLike[str]
    offset: int
    header: Header

    def __getitem__(self, index: int | EllipsisType) -> Tensor:
        """All of it, or one index of its first dimension."""
        header = self.header if index is ... else Header(self.header.shape[1:], self.header.dtype)
        octets = torch.empty(header.nbytes, dtype=torch.uint8, device="cpu")
        with open(self.path, "rb") as file:
            file.seek(self.offset + (0 if index is ... else index * header.nbytes))
            if file.readinto(octets.numpy().data) != header.nbytes:
                raise ValueError(f"{self.path}: expected {header} at byte {self.offset}, got the end of the file")
        return octets.view(header.dtype).view(header.shape)


def open_tensors(path: str | os.PathLike[str]) -> dict[str, FileTensor]:
    """Those of a safetensors file, which starts with the length of a JSON table, and that table."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            table = json.loads(file.read(length if length <= _MAX_HEADER_BYTES else 0))
            entries = [
                (key, 8 + length + entry["data_offsets"][0], list(map(int, entry["shape"])), str(entry["dtype"]))
                for key, entry in table.items()
                if key != "__metadata__"
            ]
        except (ValueError, AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"{path}: expected a safetensors file, got one that starts with no header") from error
    tensors = {key: FileTensor(path, offset, parse_header(key, shape, dtype)) for key, offset, shape, dtype in entries}
    end = max((tensor.offset + tensor.header.nbytes for tensor in tensors.values()), default=0)
    if (size := os.path.getsize(path)) < end:
        raise ValueError(f"{path}: expected {end} bytes, as its header says, got {size}. Download it again.")
    return tensors


def read_headers(path: str | os.PathLike[str]) -> dict[str, Header]:
    return {key: tensor.header for key, tensor in open_tensors(path).items()}
