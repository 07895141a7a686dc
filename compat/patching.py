"""Rebinding upstream's names, for code that imports from upstream and cannot be edited."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple, cast

import torch

from safe_ragged.metadata import remap_ragged_tensor_metadata

from . import upstream
from .generations.release import Release
from .installation import MAKE, PACKAGE
from .metadata import make_ragged_tensor_metadata
from .routing import topk
from .settings import TraceableVariable
from .wrappers import matmul, reduce, swiglu

Function = Callable[..., Any]

_PUBLIC: dict[str, Function] = {
    function.__name__: function
    for function in (make_ragged_tensor_metadata, remap_ragged_tensor_metadata, topk, matmul, reduce, swiglu)
}

_WRITES_TO_PADDING = "in a graph, this function of triton_kernels may write out of bounds"

_patched: list[Release] = []


class _Rebound(NamedTuple):
    """An attribute that `patch` has set."""

    owner: object
    name: str
    former: object
    value: object


_replaced: list[_Rebound] = []
_TRACED_INSTEAD = "_torchdynamo_inline"
"""The attribute of a function that holds another one, which Dynamo traces in its place."""
_constructors: dict[type, Callable[..., None]] = {}


def _traceable_constructor(cls: type, function: Callable[..., None]) -> Callable[..., None]:
    """Dynamo cannot use an `__init__` that has objects as defaults or in its closure, unless it is in a global."""
    _constructors[cls] = function

    @functools.wraps(function)
    def constructor(self: Any, *args: Any, **kwargs: Any) -> None:
        _constructors[cls](self, *args, **kwargs)

    return constructor


def _has_object_default(value: Any) -> bool:
    if not (isinstance(value, type) and dataclasses.is_dataclass(value)):
        return False
    return any(dataclasses.is_dataclass(field.default) for field in dataclasses.fields(value))


@functools.cache  # compiled code guards on the function, and should outlive an `unpatch`
def _replacement(release: Release, name: str) -> Function:
    """A function with the signature of upstream's `name`: the public one of `compat`, where that has it."""
    if release is upstream.found and name in _PUBLIC:
        parameters = inspect.signature(_PUBLIC[name]).parameters.values()
        if tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY) == release.signatures[name].names:
            return _PUBLIC[name]

    @functools.wraps(release.functions[name], updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return release.serve(name, args, kwargs)

    return replacement


@functools.cache
def _new_constructors(release: Release) -> dict[type, Callable[..., None]]:
    constructors = dict(release.constructors())
    for module in release.modules.values():
        for cls in vars(module).values():
            if _has_object_default(cls) and cls.__module__ == module.__name__:
                constructors[cls] = cls.__init__
    return {cls: _traceable_constructor(cls, function) for cls, function in constructors.items()}


_traceable_variable = functools.cache(TraceableVariable)  # compiled code guards on it too


def _holders(functions: list[Function]) -> Iterator[tuple[ModuleType, str, Function]]:
    """Each global of an imported module that is one of `functions`."""
    wanted = set(map(id, functions))
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # `vars` would make a lazy module load.
            for name, value in list(object.__getattribute__(module, "__dict__").items()):
                if id(value) in wanted:
                    yield module, name, value


def _rebind(owner: object, name: str, value: object) -> None:
    if (former := getattr(owner, name)) is not value:
        _replaced.append(_Rebound(owner, name, former, value))
        setattr(owner, name, value)


def patch(package: str | ModuleType = PACKAGE) -> None:
    """Rebind the functions of a copy of upstream to ones that compile whole, in every module that has imported them.

    Args:
        package: The copy, or its module name. Several copies can be patched at once, and one may be patched twice.

    Raises:
        ImportError: That package is missing, fails to import, or is no release of upstream from 3.5 on.
    """
    release = cast(Release, upstream.copy_of(package))
    release.require(next(iter(release.served), MAKE))
    names = {function: name for name, function in release.functions.items()}
    for module, attribute, function in _holders(list(names)):
        if (module, attribute) != (release.modules.get(release.matmul_name), "reduce"):  # it runs inside the operator
            _rebind(module, attribute, _replacement(release, names[function]))
    for name in release.functions:  # in case another library has put its own function there
        _rebind(release.modules[release.served[name].module], name, _replacement(release, name))
    for name, function in release.functions.items():  # for whoever holds it in a closure, an object or a default
        vars(function)[_TRACED_INSTEAD] = _replacement(release, name)
    for cls, constructor in _new_constructors(release).items():
        _rebind(cls, "__init__", constructor)
    for module, name in release.settings.values():
        if isinstance(variable := getattr(module, name), ContextVar):
            _rebind(module, name, _traceable_variable(variable))
    if release not in _patched:
        _patched.append(release)
        if release.matmul_name in release.functions:
            untraceable = [pkgutil.resolve_name(f"{release.package}.{name}") for name in release.untraceable]
            for module, attribute, function in _holders(untraceable):
                _rebind(module, attribute, torch.compiler.disable(function, reason=_WRITES_TO_PADDING))


def unpatch() -> None:
    """Undo every `patch`.

    A name that was imported in between is restored too, unless it is a public function of `compat`: that may have been
    imported from here.
    """
    while _replaced:
        owner, name, former, value = _replaced.pop()
        if isinstance(value, TraceableVariable):
            value.set(value.get())  # hands over what compiled code has set
        if getattr(owner, name, None) is value:
            setattr(owner, name, former)
    while _patched:
        release = _patched.pop()
        for function in release.functions.values():
            vars(function).pop(_TRACED_INSTEAD, None)
        originals = {_replacement(release, name): function for name, function in release.functions.items()}
        for module, name, value in _holders([function for function in originals if function not in _PUBLIC.values()]):
            setattr(module, name, originals[value])


def is_patched() -> bool:
    """Whether `patch` is in force."""
    return bool(_patched)
