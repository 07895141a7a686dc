"""Upstream's argument objects, taken apart into what an operator accepts, and put together again.

Tensors and sizes become operator arguments. All else goes by value into a JSON text, so that layers with equal
settings trace to equal graphs, and an exported program loads in another process. Saved programs hold this text, so
the format can only grow. It is a list of `[argument name, node]`, and a node is null, a boolean, a number, a string or:

    ["tensor", index]    ["output", index]    ["size", index]    ["dtype", "torch.float32"]
    ["tuple", node...]   ["list", node...]    ["function", "module:name"]    ["dict", [key, node]...]
    ["object", "module:class", [field name, node]...]

An "output" is a tensor that upstream writes to. One more argument may hold upstream's global settings: see `settings`.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import inspect
import json
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from safe_ragged._core import torch_private
from safe_ragged.metadata import RaggedTensorMetadata

# The arguments and fields that hold outputs, those that lead from a wrapper to its tensor, and those whose integers
# may follow the token count.
_OUTPUT_FIELDS = ("c", "y", "c_mx_scale", "out_scale", "actual_scale", "checksum_scale")
_DATA_FIELDS = ("storage", "data")
_SIZE_FIELDS = (
    "shape",
    "shape_max",
    "initial_shape",
    "expected_tokens_per_expt",
    "expected_slice_size",
    "fn_args",
    "fn_arg_values_matmul",
    "fn_arg_values_finalize",
)

_unimportable: dict[str, Any] = {}
"""Classes and Triton functions that were defined inside a function. Only this process can resolve their names."""


def _name_of(value: Any) -> str:
    if isinstance(value, torch.dtype):
        return str(value)
    if value is RaggedTensorMetadata:
        return "safe_ragged:RaggedTensorMetadata"
    definition = value if isinstance(value, type) else value.fn
    name = f"{definition.__module__}:{definition.__qualname__}"
    try:
        if pkgutil.resolve_name(name) is value:
            return name
    except (ImportError, AttributeError, ValueError):
        pass
    name = f"{name}#{id(value)}"
    _unimportable[name] = value
    return name


@functools.cache
def _named(name: str) -> Any:
    if "#" not in name:
        return pkgutil.resolve_name(name)
    if name not in _unimportable:
        raise ImportError(f"{name} was traced in another process: define it at the top level of a module")
    return _unimportable[name]


@torch.compiler.assume_constant_result
def _field_names(cls: type) -> tuple[str, ...] | None:
    """The attributes of a dataclass or of one of upstream's layouts, and None for any other class.

    Up to 3.6, constructors set attributes that are no fields. Dynamo in PyTorch 2.11 has no `vars`, so these are
    read from the constructors' code.
    """
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    elif hasattr(cls, "swizzle_block_shape"):
        names = []
    else:
        return None
    for base in cls.__mro__:
        for method in map(vars(base).get, ("__init__", "__post_init__")):
            if inspect.isfunction(method):
                names += [step.argval for step in dis.get_instructions(method) if step.opname == "STORE_ATTR"]
    return tuple(dict.fromkeys(names))


@torch.compiler.assume_constant_result
def _as_json(nodes: tuple[Any, ...]) -> str:
    return json.dumps(nodes, default=_name_of, separators=(",", ":"))


@torch.compiler.assume_constant_result
def _name_of_seen() -> str:
    return _name_of(torch_private.shown_functions.pop())


def _function_name(function: Any) -> str:
    if not torch.compiler.is_dynamo_compiling():
        return _name_of(function)
    # Traced code can launch a Triton function, but not ask for its name, type or identity.
    torch_private.show_function(function)
    return _name_of_seen()


class Description:
    """The keyword arguments of a call, as `text`, `tensors` and `sizes`. Dynamo traces this class."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.paths: list[str] = []
        """Where each tensor was found, as in `precision_config.b_mx_scale`."""
        self.outputs: list[int] = []
        """The indices of the tensors that upstream writes to."""
        self.sizes: list[int | torch.SymInt] = []
        self.text: str = _as_json(tuple([self._field(name, value, name, False) for name, value in arguments.items()]))

    def _field(self, name: str, value: Any, path: str, in_output: bool) -> tuple[str, Any]:
        if name == "fn" and value is not None:
            return name, ("function", _function_name(value))
        is_output = name in _OUTPUT_FIELDS or (in_output and name in _DATA_FIELDS)
        return name, self._node(value, path, is_output, name in _SIZE_FIELDS)

    def _tensor(self, tensor: Tensor, path: str, is_output: bool) -> tuple[str, int]:
        for index in self.outputs:
            if self.tensors[index] is tensor:  # `c_acc_in=c` picks another kernel than two equal tensors do
                return "tensor", index
        index = len(self.tensors)
        self.tensors.append(tensor)
        self.paths.append(path)
        if is_output:
            self.outputs.append(index)
        return "output" if is_output else "tensor", index

    def _node(self, value: Any, path: str, is_output: bool, is_size: bool) -> Any:
        if value is None or isinstance(value, (bool, str)):
            return value
        if isinstance(value, Tensor):
            return self._tensor(value, path, is_output)
        if is_size and isinstance(value, (int, torch.SymInt)):
            self.sizes.append(value)
            return "size", len(self.sizes) - 1
        if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
            return guard_scalar(value)
        if isinstance(value, torch.dtype):
            return "dtype", value
        if isinstance(value, (tuple, list)):
            items = [self._node(item, f"{path}[{i}]", is_output, is_size) for i, item in enumerate(value)]
            return "list" if isinstance(value, list) else "tuple", *items
        if isinstance(value, dict):
            return "dict", *[(key, self._node(value[key], f"{path}[{key}]", False, False)) for key in value]
        cls = type(value)
        names = _field_names(cls)
        if names is None:
            raise NotImplementedError(f"{path}: a {cls.__name__} cannot be passed to upstream in a compiled graph")
        return "object", cls, *[self._field(n, getattr(value, n), f"{path}.{n}", is_output) for n in names]


def _output_indices(node: Any) -> Iterator[int]:
    if isinstance(node, list) and node:
        if node[0] == "output":
            yield node[1]
        else:
            for item in node:
                yield from _output_indices(item)


@functools.lru_cache(maxsize=256)
def parse(text: str) -> tuple[list[Any], tuple[int, ...]]:
    """Return the fields for `rebuild`, and the indices of the outputs among the tensors."""
    fields = json.loads(text)
    return fields, tuple(_output_indices(fields))


def rebuild(fields: list[Any], tensors: Sequence[Tensor], sizes: Sequence[int]) -> dict[str, Any]:
    """Return the keyword arguments that were described, around these tensors and sizes."""
    return {name: _value(node, tensors, sizes) if type(node) is list else node for name, node in fields}


def _value(node: Any, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Any:
    if type(node) is not list:
        return node
    kind = node[0]
    if kind in ("tensor", "output"):
        return tensors[node[1]]
    if kind == "size":
        return sizes[node[1]]
    if kind == "object":
        # Without `__init__`: the original has passed it, and upstream's refuses symbolic sizes.
        instance = object.__new__(_named(node[1]))
        vars(instance).update(rebuild(node[2:], tensors, sizes))
        return instance
    if kind == "dict":
        return rebuild(node[1:], tensors, sizes)
    if kind in ("function", "dtype"):
        return _named(node[1])
    items = [_value(item, tensors, sizes) for item in node[1:]]
    return {"tuple": tuple, "list": list}[kind](items)
