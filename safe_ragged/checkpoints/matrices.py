"""The format of one matrix, from the shapes and dtypes of its tensors, held against the config."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from .._core.checks import FLOATS
from .config import Recipe, Rounding, Scheme
from .headers import Header
from .names import Group, Role

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
SCALE_DTYPES = {"fp8": (*FLOATS, *_E8M0), "mxfp4": _E8M0, "nvfp4": (torch.float8_e4m3fn,)}
FP4_FORMATS = {(1, 16): "nvfp4", (1, 32): "mxfp4"}
_DENSE = Scheme("", "float", 16, (0, 0))


@dataclass(frozen=True)
class Matrix:
    """A matrix as the file holds it, or that of every expert if the file fuses them."""

    name: str
    keys: Mapping[Role, str]
    headers: Mapping[Role, Header]
    scheme: Scheme
    format: str
    """One that `quantize` takes, or "int2", or "dense"."""
    shape: tuple[int, int, int]
    """`(experts, out, in)`."""
    block: tuple[int, int]
    is_transposed: bool = False
    """Whether the file has it as `[experts, in, out]`. The headers are then those of its transposed tensors."""
    is_interleaved: bool = False
    """Whether the file alternates the outputs of gate and linear half, which the model wants one after the other."""

    @property
    def bits(self) -> int:
        return 8 if self.format == "int8" else self.scheme.bits

    @property
    def has_zero_points(self) -> bool:
        return self.scheme.kind == "int" and not self.scheme.symmetric

    @property
    def has_e8m0_scales(self) -> bool:
        return "scales" in self.headers and self.headers["scales"].dtype in _E8M0

    @property
    def rounding(self) -> Rounding:
        """Rows stay unrounded where the kernels have no product of FP8 rows, and follow weights with E8M0 scales."""
        asked = self.scheme.rounding
        if asked != "static" and self.format not in ("fp8", "mxfp4", "int4"):
            return False
        return "e8m0" if asked is True and self.has_e8m0_scales else asked

    @property
    def description(self) -> str:
        if self.format == "dense":
            return "dense"
        scales = {(0, 0): "by tensor", (1, 0): "by channel"}.get(self.scheme.block, "{}x{}".format(*self.block))
        rows = ", FP8 rows" * bool(self.rounding) + f" ({self.rounding})" * isinstance(self.rounding, str)
        return f"{self.format} {scales}{', zero points' * self.has_zero_points}{rows}"


def blocks_in(size: int, block: int) -> int:
    return -(-size // block)


def block_for(scheme: Scheme, n_out: int, n_in: int) -> tuple[int, int]:
    height, width = scheme.block
    return height or n_out, (min(width, n_in) if scheme.kind == "int" else width) or n_in


def _format(scheme: Scheme, key: str, values: Header) -> str | None:
    """The format that such values have under the scheme, if they can have it at all."""
    if key.endswith(".qweight") != (scheme.layout != "plain"):
        return None
    if scheme.kind == "int":
        if values.dtype == torch.int8:  # `int-quantized` gives each value a byte, however few bits it has
            return "int4" if scheme.bits == 4 and values.shape[-1] % 8 == 0 else "int8"
        return f"int{scheme.bits}" if values.dtype == torch.int32 else None
    if scheme.bits == 8:
        return "fp8" if values.dtype == torch.float8_e4m3fn else None
    is_bytes = values.dtype in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
    return FP4_FORMATS.get(scheme.block) if is_bytes else None


def _shape(scheme: Scheme, key: str, values: Header) -> tuple[int, ...]:
    """That of the weights which the values stand for."""
    shape = values.shape
    if key.endswith("_blocks") and shape[-1] == 16:
        shape = (*shape[:-2], shape[-2] * 16)
    if len(shape) not in ((2, 3) if scheme.layout == "plain" else (2,)) or 0 in shape:
        raise ValueError(f"{key}: expected a matrix, or one for each expert, got {values}")
    per_value = 1 if scheme.kind == "int" and values.dtype == torch.int8 else 8 * values.dtype.itemsize // scheme.bits
    if scheme.layout == "plain":
        return *shape[:-1], shape[-1] * per_value
    return (shape[1] * per_value, shape[0]) if scheme.layout == "awq" else (shape[1], shape[0] * per_value)


def _require(matrix: Matrix, role: Role, dtypes: Iterable[torch.dtype], shapes: list[tuple[int, ...]]) -> None:
    source = f"{matrix.description} (quantization_config.{matrix.scheme.field})"
    if role not in matrix.keys:
        usual = {"scales": "weight_scale", "zero_points": "weight_zero_point", "input_scales": "input_scale"}
        usual |= {"scales": "scales", "zero_points": "qzeros"} if matrix.scheme.layout != "plain" else {}
        usual |= {"scales": "weight_scale_inv"} if matrix.scheme.field == "weight_block_size" else {}
        ending = usual.get(role, "weight_global_scale or weight_scale_2")
        is_fused = not matrix.keys["values"].startswith(f"{matrix.name}.")
        key = f"{matrix.name}_{ending.removeprefix('weight_')}" if is_fused else f"{matrix.name}.{ending}"
        raise ValueError(f"{key}: expected the {role.replace('_', ' ')} of {source} in the checkpoint, got none")
    if (header := matrix.headers[role]).dtype not in (dtypes := tuple(dtypes)) or header.shape not in shapes:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise ValueError(f"{matrix.keys[role]}: expected {names} {list(shapes[0])} for {source}, got {header}")


def _grid(matrix: Matrix) -> tuple[int, int]:
    return blocks_in(matrix.shape[1], matrix.block[0]), blocks_in(matrix.shape[2], matrix.block[1])


def _grid_shapes(matrix: Matrix, lead: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shapes in which files hold a number for each block."""
    rows, columns = _grid(matrix)
    if matrix.scheme.layout != "plain":
        return [(columns, rows)]
    shapes: list[tuple[int, ...]] = [(rows, columns), (rows, 1, columns, 1)]
    shapes += [(rows,)] * (columns == 1) + [()] * (rows == columns == 1)
    return [(*lead, *shape) for shape in shapes] + [()] * (rows == columns == 1)  # ModelOpt has one for all experts


def _fit(name: str, keys: dict[Role, str], headers: dict[Role, Header], scheme: Scheme, format: str) -> Matrix:
    """Check the values and the scales, which tell one scheme from another."""
    *lead, n_out, n_in = _shape(scheme, keys["values"], headers["values"])
    height, width = block_for(scheme, n_out, n_in)
    if lead and not scheme.block[0] and "scales" in headers and headers["scales"].shape[1:2] == (2,):
        height = blocks_in(n_out, 2)  # one scale for the gate, and one for the linear half
    matrix = Matrix(name, keys, headers, scheme, format, (lead[0] if lead else 1, n_out, n_in), (height, width))
    if n_in % (step := width if format.endswith("fp4") else 8 if scheme.layout == "awq" else 1):
        raise ValueError(f"{keys['values']}: expected a multiple of {step} inputs for {format}, got {n_in}")
    _require(matrix, "scales", SCALE_DTYPES.get(format, FLOATS), _grid_shapes(matrix, tuple(lead)))
    return matrix


def _check_others(matrix: Matrix) -> None:
    lead = matrix.shape[:1] if len(matrix.headers["values"].shape) > 2 else ()
    scalars = [(*lead, *ones) for ones in ((), (1,), (1, 1))] + [()]
    last_scales = [role for role in matrix.keys if role in ("factors", "divisors")]
    if len(last_scales) > (matrix.format == "nvfp4"):
        raise ValueError(f"{matrix.keys[last_scales[-1]]}: expected no such tensor for {matrix.description}, got one")
    if matrix.format == "nvfp4":
        _require(matrix, last_scales[0] if last_scales else "factors", FLOATS, scalars)
    if matrix.rounding == "static":
        _require(matrix, "input_scales", FLOATS, scalars)
    if matrix.has_zero_points or (matrix.scheme.kind == "int" and "zero_points" in matrix.keys):
        rows, columns = _grid(matrix)
        n_words = blocks_in(rows * matrix.bits, 32)
        if matrix.scheme.layout != "plain":
            _require(matrix, "zero_points", [torch.int32], [(columns, n_words)])
        elif "zero_points" in matrix.keys and matrix.headers["zero_points"].dtype == torch.int8:
            _require(matrix, "zero_points", [torch.int8], _grid_shapes(matrix, lead))
        else:
            _require(matrix, "zero_points", [torch.int32], [(*lead, n_words, columns)])


def _keys(group: Group) -> dict[Role, str]:
    keys: dict[Role, str] = {}
    for role, key in group.tensors:
        if role is None:
            raise ValueError(f"{key}: expected only tensors whose meaning for {group.name} is known, got this one")
        if keys.setdefault(role, key) != key:
            raise ValueError(f"{key}: expected one tensor with the {role} of {group.name}, got {keys[role]} too")
    if "values" not in keys:
        raise ValueError(f"{group.dense_key}: expected its values in the checkpoint, got only {list(keys.values())}")
    return keys


def resolve(
    group: Group,
    headers: Mapping[str, Header],
    recipe: Recipe,
    aliases: Iterable[str] = (),
    shape: tuple[int, ...] | None = None,
    is_transposed: bool = False,
) -> Matrix:
    """Find the scheme that the tensors fit, or raise a `ValueError` that names one of them.

    Args:
        aliases: Other names by which the config may know the matrix.
        shape: `(out, in)`, if the model says so.
        is_transposed: Whether the tensors of fused experts have their last two dimensions swapped.
    """
    keys = _keys(group)
    own = {role: headers[key] for role, key in keys.items()}
    own = {role: header.transposed() for role, header in own.items()} if is_transposed else own
    schemes, errors = recipe.candidates((group.name, *aliases)), []
    for scheme in schemes:
        if (format := _format(scheme, keys["values"], own["values"])) is None:
            continue
        try:
            matrix = _fit(group.name, keys, own, scheme, format)
            check_shape(matrix, shape)
        except ValueError as error:
            errors.append(error)
            continue
        _check_others(matrix)
        return replace(matrix, is_transposed=True) if is_transposed else matrix
    if errors:
        raise errors[0]
    kinds = {"float8": "float8_e4m3fn"}
    wanted = dict.fromkeys(f"{kinds.get(name := f'{s.kind}{s.bits}', name)} ({s.field})" for s in schemes)
    raise ValueError(
        f"{keys['values']}: expected the values that quantization_config describes, {' or '.join(wanted) or 'none'}, "
        f"got {own['values']} beside {[key for key in keys.values() if key != keys['values']]}"
    )


def check_shape(matrix: Matrix, shape: tuple[int, ...] | None) -> None:
    if shape is not None and matrix.shape[1:] != tuple(shape):
        raise ValueError(
            f"{matrix.keys['values']}: expected {list(shape)} weights, as the model has, got {list(matrix.shape[1:])} "
            f"in {matrix.description}"
        )


def dense_matrix(name: str, headers: Mapping[str, Header], shape: tuple[int, ...] | None = None) -> Matrix:
    """A linear layer's, which the checkpoint left unquantised."""
    keys: dict[Role, str] = {"values": f"{name}.weight"}
    if f"{name}.bias" in headers:
        keys["bias"] = f"{name}.bias"
    n_out, n_in = headers[keys["values"]].shape
    own = {role: headers[key] for role, key in keys.items()}
    matrix = Matrix(name, keys, own, _DENSE, "dense", (1, n_out, n_in), (n_out, n_in))
    check_shape(matrix, shape)
    return matrix
