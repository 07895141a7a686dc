"""One matrix's tensors, from the layout of their file to that of `QuantizedWeights`, and back to the same bits.

Here each tensor has the experts first and the outputs second, and a zero point is a code in a byte of its own.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from .matrices import Matrix, blocks_in
from .names import Role

Fetch = Callable[[str], Tensor]
"""Reads the tensor with that key."""

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the output in each nibble of a word
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of each output


def bytes_of(tensor: Tensor) -> Tensor:
    """`[..., n]` to uint8 `[..., n * itemsize]`. `view` minds the stride of a single element, which may be any."""
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).view(*tensor.shape[:-1], -1)


def split_words(words: Tensor, bits: int) -> Tensor:
    """int32 `[..., n]` to uint8 `[..., n * 32 / bits]`, low bits first."""
    octets = bytes_of(words)
    return torch.stack([octets >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)


def join_words(codes: Tensor, bits: int) -> Tensor:
    """The reverse, with zeros to fill the last word."""
    codes = pad(codes, (0, -codes.shape[-1] % (32 // bits))).unflatten(-1, (-1, 8 // bits))
    octets = codes[..., 0].clone(memory_format=torch.contiguous_format)
    for index in range(1, 8 // bits):
        octets |= codes[..., index] << index * bits
    return octets.view(torch.int32)


def _transpose_nibbles(words: Tensor) -> Tensor:
    """In `[m, 8, n]`, swap nibble `j` of row `i` with nibble `i` of row `j`: by quadrants, with no word unpacked."""
    words = words.clone(memory_format=torch.contiguous_format)
    for step, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        low, high = words.unflatten(1, (-1, 2, step)).unbind(2)
        difference = (low >> 4 * step).bitwise_xor_(high).bitwise_and_(mask)
        high ^= difference
        low ^= difference.bitwise_left_shift_(4 * step)
    return words


def signed(codes: Tensor) -> Tensor:
    """int8 values, from bytes or words that hold each plus 128."""
    return (bytes_of(codes) ^ 0x80).view(torch.int8)


def unsigned(values: Tensor) -> Tensor:
    return bytes_of(values) ^ 0x80


def _read_values(matrix: Matrix, values: Tensor) -> Tensor:
    if matrix.scheme.layout == "awq":
        n_experts, n_out, n_in = matrix.shape
        words = _transpose_nibbles(values.reshape(-1, 8, n_out // 8))[:, _AWQ_NIBBLES]
        return words.view(n_experts, n_in // 8, 8, -1).permute(0, 3, 2, 1).flatten(1, 2)
    if matrix.scheme.layout != "plain":
        values = values.mT
    if matrix.format == "int8" and values.dtype == torch.int32:
        values = signed(values)
    elif matrix.format == "int4" and values.dtype == torch.int8:
        if (codes := values.view(torch.uint8) + 8).max() > 15:
            raise ValueError(
                f"{matrix.keys['values']}: expected values from -8 to 7, here and in the next experts, got others"
            )
        values = join_words(codes, 4)
    elif matrix.format.endswith("fp4"):
        values = values.view(torch.uint8)
    return values.reshape(*matrix.shape[:2], -1)


def _write_values(matrix: Matrix, values: Tensor) -> Tensor:
    if matrix.scheme.layout == "awq":
        words = values[0].unflatten(0, (-1, 8)).permute(2, 1, 0)[:, _AWQ_ORDER]
        return _transpose_nibbles(words).flatten(0, 1)
    if matrix.format == "int8" and matrix.headers["values"].dtype == torch.int32:
        values = unsigned(values).view(torch.int32)
    elif matrix.format == "int4" and matrix.headers["values"].dtype == torch.int8:
        values = split_words(values, 4) - 8
    return values if matrix.scheme.layout == "plain" else values.mT


def _add_to_zero_points(matrix: Matrix, words: Tensor, step: int) -> Tensor:
    if matrix.scheme.layout == "gptq":
        return join_words((split_words(words, matrix.bits) + step % 256) & (1 << matrix.bits) - 1, matrix.bits)
    if matrix.scheme.layout == "gptqmodel":
        return words + step * (0xFFFFFFFF // ((1 << matrix.bits) - 1))
    return words


def _read_zero_points(matrix: Matrix, stored: Tensor) -> Tensor:
    n_experts, n_rows = matrix.shape[0], blocks_in(matrix.shape[1], matrix.block[0])
    if stored.dtype == torch.int8:
        return (stored.view(torch.uint8) + (1 << matrix.bits - 1)).reshape(n_experts, n_rows, -1)
    words = stored.mT if matrix.scheme.layout == "plain" else _add_to_zero_points(matrix, stored, 1)
    codes = split_words(words, matrix.bits)
    if matrix.scheme.layout == "awq":
        codes = codes.unflatten(-1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2)
    return codes[..., :n_rows].mT.reshape(n_experts, n_rows, -1)


def _write_zero_points(matrix: Matrix, codes: Tensor) -> Tensor:
    if matrix.headers["zero_points"].dtype == torch.int8:
        return codes - (1 << matrix.bits - 1)
    codes = codes.mT
    if matrix.scheme.layout == "awq":
        codes = codes.unflatten(-1, (-1, 8))[..., _AWQ_ORDER].flatten(-2)
    words = join_words(codes, matrix.bits)
    return words.mT if matrix.scheme.layout == "plain" else _add_to_zero_points(matrix, words, -1)


def _read_scales(matrix: Matrix, tensor: Tensor) -> Tensor:
    tensor = tensor.view(torch.uint8) if tensor.dtype == torch.float8_e8m0fnu else tensor
    n_rows = blocks_in(matrix.shape[1], matrix.block[0])
    if matrix.scheme.layout != "plain":
        return tensor.reshape(matrix.shape[0], -1, n_rows).mT
    return tensor.reshape(matrix.shape[0], n_rows, -1)


def read(matrix: Matrix, role: Role, tensor: Tensor) -> Tensor:
    readers = {"values": _read_values, "scales": _read_scales, "zero_points": _read_zero_points}
    if tensor.dim() == 0:
        tensor = tensor.expand(matrix.shape[0])
    elif tensor.dim() == 3 and matrix.is_transposed:
        tensor = tensor.mT
    if role not in readers:
        return tensor.reshape(matrix.shape[0], -1)
    tensor = readers[role](matrix, tensor)
    return tensor.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if matrix.is_interleaved else tensor


def write(matrix: Matrix, role: Role, tensor: Tensor) -> Tensor:
    """What may have been trained keeps the dtype that it has now."""
    shape, dtype = matrix.headers[role]
    if matrix.is_interleaved and tensor.dim() == 3:
        tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    if role == "values":
        tensor = _write_values(matrix, tensor)
    elif role == "zero_points":
        tensor = _write_zero_points(matrix, tensor)
    elif role == "scales" and matrix.scheme.layout != "plain":
        tensor = tensor.mT
    if role != "bias" and matrix.format != "dense":
        tensor = tensor.view(dtype) if dtype.itemsize == 1 else tensor.to(dtype)
    tensor = tensor.reshape(shape) if shape else tensor.flatten()[0]
    return tensor.mT if len(shape) == 3 and matrix.is_transposed else tensor


def implied(matrix: Matrix) -> dict[Role, Tensor]:
    """The file's tensors that the format leaves no choice of. They are checked, not kept, and written anew."""
    n_experts, n_out, n_in = matrix.shape
    tensors: dict[Role, Tensor] = {}
    if "shape" in matrix.keys:
        tensors["shape"] = torch.tensor(matrix.shape[3 - len(matrix.headers["values"].shape) :], device="cpu")
    if "groups" in matrix.keys:
        tensors["groups"] = torch.arange(n_in, device="cpu") // matrix.block[1]
    if "zero_points" in matrix.keys and matrix.scheme.kind == "float":
        tensors["zero_points"] = torch.zeros(matrix.headers["zero_points"].shape, device="cpu")
    elif "zero_points" in matrix.keys and not matrix.has_zero_points:
        grid = n_experts, blocks_in(n_out, matrix.block[0]), blocks_in(n_in, matrix.block[1])
        middle = torch.full(grid, 1 << matrix.bits - 1, dtype=torch.uint8, device="cpu")
        tensors["zero_points"] = write(matrix, "zero_points", middle)
    return {role: tensor.to(matrix.headers[role].dtype) for role, tensor in tensors.items()}


_IMPLIED_BY = {
    "shape": "the shape of the values",
    "groups": "groups that ascend, as permuted columns (desc_act, actorder) are not served",
    "zero_points": "the middle code, since quantization_config says symmetric (check sym and checkpoint_format)",
}


def check_implied(matrix: Matrix, expected: dict[Role, Tensor], fetch: Fetch) -> None:
    for role, tensor in expected.items():
        got = fetch(matrix.keys[role]).cpu()
        if not torch.equal(*((got.float(), tensor.float()) if got.is_floating_point() else (got, tensor))):
            raise ValueError(f"{matrix.keys[role]}: expected {_IMPLIED_BY[role]}, got {got.flatten()[:8].tolist()}")
