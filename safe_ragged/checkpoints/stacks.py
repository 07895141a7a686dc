"""The matrices of one projection, joined: expert after expert, and the gate's with the linear half's."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import layouts
from .headers import Header
from .layouts import Fetch
from .matrices import Matrix, blocks_in
from .names import Role
from .packing import Packing

Device = torch.device | str | int

_BATCH_BYTES = 1 << 20
_VALUES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8, "int4": torch.int32}


def _kind(matrix: Matrix) -> tuple[object, ...]:
    scales = matrix.block, matrix.has_e8m0_scales, "divisors" in matrix.keys
    return matrix.format, scales, matrix.has_zero_points, matrix.rounding


def _spread(grid: Tensor, block: tuple[int, int], smaller: tuple[int, int], shape: tuple[int, ...]) -> Tensor:
    """One number for each block, repeated for each of the smaller blocks in it."""
    for dim in (1, 2):
        if (times := block[dim - 1] // smaller[dim - 1]) > 1:
            grid = grid.repeat_interleave(times, dim).narrow(dim, 0, blocks_in(shape[dim], smaller[dim - 1]))
    return grid


def _batches(matrices: Sequence[Matrix], role: Role) -> Iterator[Sequence[Matrix]]:
    """Runs of matrices whose tensors are converted together: small ones would spend their time in Python."""
    for (header, _), run in itertools.groupby(matrices, lambda matrix: (matrix.headers[role], matrix.scheme)):
        alike, size = list(run), max(_BATCH_BYTES // header.nbytes, 1)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    if (dtype := tensors[0].dtype).itemsize > 1:
        return torch.stack(list(tensors))
    return torch.stack([tensor.view(torch.uint8) for tensor in tensors]).view(dtype)  # `stack` lacks some such dtypes


@dataclass(frozen=True)
class Stack:
    rows: tuple[tuple[Matrix, ...], ...]
    """For each expert, or once for all, its matrix or the pair of gate and linear half."""
    interleaved: bool = False
    """Whether the outputs of such a pair alternate."""

    @property
    def matrices(self) -> Iterator[Matrix]:
        return (matrix for row in self.rows for matrix in row)

    @property
    def first(self) -> Matrix:
        return self.rows[0][0]

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(experts, out, in)`."""
        n_experts, n_out, n_in = self.first.shape
        return n_experts * len(self.rows), n_out * len(self.rows[0]), n_in

    @functools.cached_property
    def block(self) -> tuple[int, int]:
        """The file's, or a divisor of it: no block may span gate and linear half, and integers need equal groups."""
        (height, width), (_, n_out, n_in) = self.first.block, self.first.shape
        if self.first.scheme.kind == "int":
            return 1, math.gcd(width, n_in)
        if len(self.rows[0]) > 1:
            height = 1 if self.interleaved else math.gcd(height, n_out)
        return height, width

    def check_alike(self) -> None:
        first, kind = self.first, _kind(self.first)
        if other := next((matrix for matrix in self.matrices if _kind(matrix) != kind), None):
            raise ValueError(
                f"{other.keys['values']}: expected {first.description}, like {first.name}, got {other.description}. "
                "A layer's experts stay packed only in one format. Load the model with dequantize=True."
            )

    @functools.cached_property
    def packing(self) -> Packing | None:
        """None if the matrices are dense, or if no kernel reads their format."""
        first, (n_experts, n_out, n_in), (height, width) = self.first, self.shape, self.block
        if first.format in ("dense", "int2") or (first.format == "int4" and width % 8):
            return None
        dtype = _VALUES.get(first.format, torch.uint8)
        dtypes = {matrix.headers["scales"].dtype for matrix in self.matrices}
        scales_dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        if first.has_e8m0_scales:
            scales_dtype = torch.uint8
        n_groups, scalars = blocks_in(n_in, width), Header((n_experts, len(self.rows[0])), torch.float32)
        headers: dict[Role, Header] = {
            "values": Header((n_experts, n_out, n_in * first.bits // (8 * dtype.itemsize)), dtype),
            "scales": Header((n_experts, blocks_in(n_out, height), n_groups), scales_dtype),
        }
        if first.has_zero_points:
            headers["zero_points"] = Header((n_experts, blocks_in(n_out, 8 if first.bits == 4 else 1), n_groups), dtype)
        if first.format == "nvfp4":
            headers["factors"] = Header((n_experts, n_out), torch.float32) if self.interleaved else scalars
        if "divisors" in first.keys:  # only to be saved: the reciprocal of a factor may differ from it in the last bit
            headers["divisors"] = scalars
        if first.rounding == "static":
            headers["input_scales"] = scalars
        return Packing(first.format, self.shape, self.block, first.rounding, headers)

    def _parts(self, joined: Tensor) -> Iterator[tuple[tuple[Matrix, ...], Tensor]]:
        """Each part's matrices, with their view of a tensor that has the experts first and the outputs second."""
        n_parts = len(self.rows[0])
        parts = [joined[:, i::n_parts] for i in range(n_parts)] if self.interleaved else joined.chunk(n_parts, 1)
        return zip(zip(*self.rows, strict=True), parts, strict=True)

    def _places(self, joined: Tensor) -> Iterator[tuple[Matrix, Tensor]]:
        for matrices, part in self._parts(joined):
            yield from zip(matrices, part.chunk(len(matrices)), strict=True)

    def _read_batch(self, batch: Sequence[Matrix], role: Role, fetch: Fetch, device: Device) -> Tensor:
        matrix, tensors = batch[0], [fetch(each.keys[role]) for each in batch]
        if len(batch) > 1:
            matrix, tensors = replace(matrix, shape=(len(batch), *matrix.shape[1:])), [_stacked(tensors)]
        tensor = layouts.read(matrix, role, tensors[0].to(device))
        return _spread(tensor, matrix.block, self.block, matrix.shape) if role in ("scales", "zero_points") else tensor

    def _join(self, role: Role, header: Header, fetch: Fetch, device: Device) -> Tensor:
        if len(self.rows) == len(self.rows[0]) == 1:
            return self._read_batch([self.first], role, fetch, device).to(header.dtype).contiguous()
        joined = torch.empty(header.shape, dtype=header.dtype, device=device)
        for matrices, part in self._parts(joined):
            batches = list(_batches(matrices, role))
            for batch, place in zip(batches, part.split([len(b) * b[0].shape[0] for b in batches]), strict=True):
                place.copy_(self._read_batch(batch, role, fetch, device))
        return joined

    def _check_implied(self, fetch: Fetch) -> None:
        first, expected = self.first, layouts.implied(self.first)
        for matrix in self.matrices:
            is_alike = (matrix.headers, matrix.scheme) == (first.headers, first.scheme)
            layouts.check_implied(matrix, expected if is_alike else layouts.implied(matrix), fetch)

    def read(self, role: Role, fetch: Fetch, device: Device = "cpu") -> Tensor:
        """One of the tensors in `packing.headers`."""
        assert self.packing is not None
        header, (n_experts, n_out, _) = self.packing.headers[role], self.shape
        if role == "values":
            self._check_implied(fetch)
        if role == "zero_points":
            codes = self._join(role, Header((n_experts, n_out, header.shape[2]), torch.uint8), fetch, device)
            return layouts.join_words(codes.mT, 4).mT.contiguous() if self.first.bits == 4 else layouts.signed(codes)
        if role in ("values", "scales"):
            return self._join(role, header, fetch, device)
        source = "divisors" if role == "factors" and "divisors" in self.first.keys else role
        scalars = self._join(source, Header((n_experts, len(self.rows[0])), torch.float32), fetch, "cpu")
        is_sound = scalars.isfinite() & (scalars >= 0 if source == "factors" else scalars > 0)
        if not is_sound.all():
            matrix = next(matrix for matrix, place in self._places(is_sound) if not place.all())
            raise ValueError(f"{matrix.keys[source]}: expected a positive number, got {fetch(matrix.keys[source])}")
        scalars = scalars if source == role else scalars.reciprocal()
        return scalars.repeat(1, header.shape[1] // scalars.shape[1]).to(device)

    def read_bias(self, fetch: Fetch, dtype: torch.dtype, device: Device = "cpu") -> Tensor:
        return self._join("bias", Header(self.shape[:2], dtype), fetch, device)

    def read_dense(self, fetch: Fetch, dtype: torch.dtype, device: Device = "cpu") -> Tensor:
        """`[experts, out, in]`. The matrices may differ in format."""
        joined = torch.empty(self.shape, dtype=dtype, device=device)
        for matrix, place in self._places(joined):
            Stack(((matrix,),))._expand(fetch, place)
        return joined

    def _expand(self, fetch: Fetch, out: Tensor) -> None:
        matrix, device = self.first, out.device
        if matrix.format == "dense":
            out.copy_(self._read_batch([matrix], "values", fetch, device))
        elif self.packing is not None:
            tensors = {role: self.read(role, fetch, device) for role in self.packing.headers}
            out.copy_(self.packing.weights(tensors).dequantize(out.dtype).mT)
        else:
            self._check_implied(fetch)
            values, middle = self._read_batch([matrix], "values", fetch, device), 1 << matrix.bits - 1
            groups = layouts.split_words(values, matrix.bits).float().unflatten(2, (-1, self.block[1]))
            groups -= (
                self._read_batch([matrix], "zero_points", fetch, device)[..., None]
                if matrix.has_zero_points
                else middle
            )
            out.copy_(groups.mul_(self._read_batch([matrix], "scales", fetch, device)[..., None]).flatten(2))

    def write(self, tensors: Mapping[Role, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The file's keys and tensors, from those that `read`, `read_bias` and, if dense, `read_dense` gave."""
        for role, joined in tensors.items():
            if role == "zero_points" and self.first.bits == 8:
                joined = layouts.unsigned(joined)
            elif role == "zero_points":
                joined = layouts.split_words(joined.mT, 4).mT[:, : self.shape[1]]
            elif role == "factors":
                joined = joined[:, : len(self.rows[0])]
            for matrix, place in self._places(joined) if role in self.first.keys else ():
                if role in ("scales", "zero_points"):
                    place = place[:, :: matrix.block[0] // self.block[0], :: matrix.block[1] // self.block[1]]
                yield matrix.keys[role], layouts.write(matrix, role, place)
        for matrix in self.matrices:
            yield from ((matrix.keys[role], tensor) for role, tensor in layouts.implied(matrix).items())
