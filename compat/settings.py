"""Upstream's global settings, such as its tile constraints, which traced code may change between two calls.

A graph holds no such change: Dynamo makes it after the graph has run, and export only while it traces. So each traced
call takes along the settings of its own moment, and the operator puts them in force around upstream's function.
"""

from __future__ import annotations

import contextlib
import importlib
import threading
from contextvars import ContextVar, Token
from types import ModuleType
from typing import NamedTuple

import torch

from safe_ragged._core.torch_private import is_exporting

ARGUMENT = "global settings"
"""Their name in the description of a call. No parameter of upstream's can have it."""


class Setting(NamedTuple):
    """A global of upstream's. After 3.7, most are a `ContextVar`."""

    module: ModuleType
    name: str


class Change(NamedTuple):
    """What traced code has made of a setting."""

    value: object
    is_update: bool
    """Whether `value` is a dict of constraints that go on top of those in force."""

    def applied_to(self, former: object) -> object:
        if self.is_update and isinstance(former, dict) and isinstance(self.value, dict):
            return former | self.value
        return self.value


class _Undo(NamedTuple):
    change: Change | None
    token: Token[object] | None


class TraceableVariable:
    """Stands in for a `ContextVar`, which Dynamo can neither read nor set. Traced code sees only its own changes."""

    def __init__(self, variable: ContextVar[object]) -> None:
        self.variable = variable
        self.traced = threading.local()  # not a subclass with a default: Dynamo loses what it writes to one

    def change(self) -> Change | None:
        """What traced code in this thread has set since eager code last did."""
        return getattr(self.traced, "change", None)

    def get(self) -> object:
        change = self.change()
        former = None if torch.compiler.is_dynamo_compiling() else self.variable.get()
        return former if change is None else change.applied_to(former)

    def set(self, value: object) -> _Undo:
        change = self.change()
        if torch.compiler.is_dynamo_compiling():
            self.traced.change = Change(value, isinstance(value, dict) and (change is None or change.is_update))
            return _Undo(change, None)
        self.traced.change = None
        return _Undo(change, self.variable.set(value))

    def reset(self, undo: _Undo) -> None:
        self.traced.change = undo.change
        if undo.token is not None:
            self.variable.reset(undo.token)


def find(package: str, matmul_name: str) -> dict[str, Setting]:
    """The settings that this copy of upstream has, by their paths within it."""
    known = {
        f"{matmul_name}_details.opt_flags": ("_opt_flags_constraints", "_opt_flags", "_idle_sms"),
        "reduce": ("_opt_flags",),
        "proton_opts": ("_launch_metadata_allow_sync",),
    }
    found: dict[str, Setting] = {}
    for path, names in known.items():
        with contextlib.suppress(ModuleNotFoundError):
            module = importlib.import_module(f"{package}.{path}")
            found |= {f"{path}.{name}": Setting(module, name) for name in names if hasattr(module, name)}
    return found


def of_this_moment(settings: dict[str, Setting]) -> dict[str, Change]:
    """What a traced call takes along. A setting that is left out is read when the operator runs."""
    changes = {}
    for path, setting in settings.items():
        held = getattr(setting.module, setting.name)
        if not isinstance(held, (ContextVar, TraceableVariable)):
            changes[path] = Change(held, False)  # Dynamo follows a plain global, and guards on it
        elif not torch.compiler.is_dynamo_compiling():
            changes[path] = Change(held.get(), False)
        elif isinstance(held, TraceableVariable) and (change := held.change()) is not None:
            changes[path] = change
    if is_exporting():  # the process that runs the program decides what this one has left open
        return {path: change for path, change in changes.items() if change.value}
    return changes


def put_in_force(
    settings: dict[str, Setting], changes: dict[str, tuple[object, bool]], scope: contextlib.ExitStack
) -> None:
    """Make the changes until `scope` ends."""
    for path, fields in changes.items():
        (module, name), change = settings[path], Change(*fields)
        held = getattr(module, name)
        if isinstance(held, (ContextVar, TraceableVariable)):
            undo = held.set(change.applied_to(held.get()))
            scope.callback(held.reset, undo)  # type: ignore[arg-type]  # each kind takes what its own `set` returns
        elif held != change.value:  # all threads share it, so it is left alone where it can be
            scope.callback(setattr, module, name, held)
            setattr(module, name, change.value)
