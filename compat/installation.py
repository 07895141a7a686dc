"""One copy of upstream: its functions, their signatures, and whether they can serve a call."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from safe_ragged._core.dispatch import is_plain_eager

from .settings import Setting

PACKAGE = "triton_kernels"
MAKE = "make_ragged_tensor_metadata"

Generation = Literal["routing", "matmul_ogs", "matmul"]
Arguments = dict[str, Any]

_SUPPORT = (
    "topk and the metadata work without upstream; all else needs the python/triton_kernels folder of Triton's "
    "repository, from release 3.5 on. Before 3.7 it has no matmul, and compat.patch() serves its matmul_ogs"
)


class Served(NamedTuple):
    """A function of upstream's that can be traced. The installation's method of the same name stands in for it."""

    module: str
    parameters: str
    """Those that the method understands, with a tensor first. Only upstream, in eager mode, takes any other."""


class Signature(NamedTuple):
    """What `Installation.bind` needs of an `inspect.Signature`, in a form that Dynamo reads."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    neutral: dict[str, Any]
    """For an option, the value that means "not given"."""


def _signature(function: Callable[..., Any]) -> Signature:
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    # Upstream reads None as its empty `InFlexData` or `OutFlexData`.
    defaults = {name: None if dataclasses.is_dataclass(value) else value for name, value in defaults.items()}
    required = tuple(name for name, value in defaults.items() if value is inspect.Parameter.empty)
    neutral = {name: value for name, value in defaults.items() if value is None or value is False}
    return Signature(tuple(defaults), required, neutral)


def import_failure(error: Exception) -> str:
    """The end of a summary."""
    return f"fails to import ({type(error).__name__}: {error})"


class Installation:
    """What was found under a package name. Each release is a subclass in `generations`; this class is "nothing"."""

    generation: ClassVar[Generation | None] = None
    title: ClassVar[str]
    mark: ClassVar[tuple[str, str]]
    """A module, and a text in its source that tells this release from the earlier ones."""
    served: ClassVar[dict[str, Served]] = {}

    def __init__(self, package: str, summary: str = "") -> None:
        self.package, self.summary = package, summary
        self.modules: dict[str, ModuleType] = {}
        self.functions: dict[str, Callable[..., Any]] = {}
        """Upstream's own functions, taken before `patch` can rebind them."""
        self.signatures: dict[str, Signature] = {}
        self.settings: dict[str, Setting] = {}

    def load(self) -> None:
        """Import the served functions, as far as they import."""
        try:
            for name, (path, _) in self.served.items():
                self.modules[path] = importlib.import_module(f"{self.package}.{path}")
                self.functions[name] = getattr(self.modules[path], name)
                self.signatures[name] = _signature(self.functions[name])
        except Exception as error:  # against another Triton than its own, upstream fails in many ways
            self.summary = f"{self.package} {self.title} {import_failure(error)}"
        else:
            self.summary = f"{self.package} {self.title} is installed"

    def require(self, name: str) -> None:
        """Raise `ImportError` unless upstream's function `name` is there."""
        if name not in self.functions:
            raise ImportError(f"compat needs upstream's {name}, but {self.summary}. Supported: {_SUPPORT}.")

    def obstacle(self, name: str, tensor: Tensor) -> str | None:
        """Why upstream's function `name` cannot serve `tensor` now, or None if it can."""
        if not is_plain_eager(tensor):
            return "the call is being traced"
        if name not in self.functions:
            return self.summary if name in self.served or not self.served else f"this release has no {name}"
        if not is_on_current_gpu(tensor):
            return "the tensor is not on the current GPU"
        if tensor.numel() == 0:
            return "the tensor is empty"
        return None

    def bind(self, name: str, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        """The arguments of a call by name, in the order of upstream's signature, without the options not given."""
        names, required, neutral = self.signatures[name]
        if len(args) > len(names):
            raise TypeError(f"{name}: expected at most {len(names)} arguments, got {len(args)}")
        given = {names[index]: value for index, value in enumerate(args)}
        for key in kwargs:
            if key not in names:
                raise TypeError(f"{key}: {name} of {self.package} {self.title} has no such parameter")
            if key in given:
                raise TypeError(f"{key}: {name} got it both by position and by name")
            given[key] = kwargs[key]
        arguments = {}
        for key in names:
            if key not in given:
                if key in required:
                    raise TypeError(f"{key}: {name} requires this argument")
            elif not (key in neutral and isinstance(given[key], (bool, type(None))) and given[key] is neutral[key]):
                arguments[key] = given[key]
        return arguments

    def serve(self, name: str, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Answer a call of upstream's function `name`."""
        self.require(name)
        arguments = self.bind(name, args, kwargs)
        understood = self.served[name].parameters.split()
        others = [key for key in arguments if key not in understood]
        if not others:
            return getattr(self, name)(**arguments)
        if not is_plain_eager(data_of(arguments[understood[0]])):
            raise NotImplementedError(
                f"{others[0]}: {name} has this option only in eager mode; "
                "make the call in a function under torch.compiler.disable"
            )
        return self.functions[name](**arguments)


def is_on_current_gpu(tensor: Tensor) -> bool:
    """Upstream launches on the current device, wherever its arguments are."""
    return tensor.is_cuda and tensor.device.index == torch.cuda.current_device()


def data_of(value: Any) -> Any:
    """The `torch.Tensor` inside upstream's wrapper class. Anything else passes unchanged."""
    return value if isinstance(value, Tensor) or not hasattr(value, "storage") else value.storage.data
