"""Repeat a whole operator from a record of its launches, because without CUDA graphs the host bounds a small model.

What an operator allocates and launches follows from the layout of its arguments, never from their values. So its second
call with one layout is recorded, and later ones only allocate and launch. A call that does anything else on the device,
such as a copy or an assertion, is never replayed.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from triton.tools.tensor_descriptor import TensorDescriptor

from ...formats import CACHED_PLANS, PLAIN_TYPES
from ..gemm.operands import precision
from .launch import Compiled, current_stream, is_direct, this_thread
from .plans import allocator, layout_key
from .prepared import Prepared

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.empty_strided, _aten.empty_like, _aten.new_empty)
_ALIGNMENT = 512  # as PyTorch's allocator has it
# A replay holds all its memory from start to end. A call that needs more than this keeps the device busy in any case.
_MOST_SCRATCH = 2**29


@dataclass(eq=False)
class Buffer:
    """An allocation, with the first launch after it and the last that uses it. `neighbours` relies on the former."""

    size: int
    first: int
    last: int = -1


def pack(buffers: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Return an offset for each buffer and the bytes that they need. Those that never live together share memory."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer in sorted(buffers, key=lambda buffer: -buffer.size):
        offset, size = 0, -(-buffer.size // _ALIGNMENT) * _ALIGNMENT
        taken = [span for other, span in spans.items() if other.first <= buffer.last and buffer.first <= other.last]
        for start, end in sorted(taken):
            if offset + size > start:
                offset = max(offset, end)
        spans[buffer] = offset, offset + size
    return {buffer: span[0] for buffer, span in spans.items()}, max([span[1] for span in spans.values()], default=0)


@dataclass(eq=False)
class Record:
    """An address in it is an offset from a base. The bases are the input tensors, the outputs, the scratch, and 0."""

    sequence: type
    outputs: list[tuple[Any, ...]]
    scratch_bytes: int
    launches: list[tuple[Prepared, list[tuple[int, int]]]]

    def play(self, inputs: list[Tensor]) -> Any:
        empty, stream = allocator(inputs[0]), current_stream(inputs[0])
        outputs = [empty(*layout) for layout in self.outputs]
        scratch = empty((self.scratch_bytes,), (1,), torch.uint8)
        bases = [tensor.data_ptr() for tensor in (*inputs, *outputs, scratch)]
        for launcher, arguments in _fill(self, stream, *bases, 0):
            launcher(*arguments)
        return self.sequence(outputs)


@functools.lru_cache(maxsize=CACHED_PLANS)
def _fill(record: Record, stream: int, *bases: int) -> list[tuple[Any, tuple[Any, ...]]]:
    """In a loop over steps of one size, each layer meets the same addresses again."""
    return [
        (prepared.launcher, prepared.fill(stream, [bases[base] + offset for base, offset in addresses]))
        for prepared, addresses in record.launches
    ]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Recorder(TorchDispatchMode):
    """Watches what PyTorch does in a call, and is told of its launches."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.n_inputs, self.is_complete = len(inputs), True
        self.inputs = {tensor.data_ptr(): i for i, tensor in enumerate(inputs) if tensor.numel()}
        self.buffers: dict[int, Buffer] = {}  # by address, so the latest of those that have had it
        self.launches: list[tuple[Prepared, list[tuple[Buffer | int, int]]]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it never runs under Dynamo, whose import takes seconds

    def __enter__(self) -> None:
        """The base class would also set flags of the whole process, which two threads can leave set for good."""
        this_thread.recorder = self
        _push_mode(self)

    def __exit__(self, *error: Any) -> None:
        _pop_mode()
        this_thread.recorder = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket in _ALLOCATIONS:
            self.buffers[_storage(result)] = Buffer(result.untyped_storage().nbytes(), len(self.launches))
        elif not (operator.is_view and isinstance(result, Tensor) and _storage(result) == _storage(args[0])):
            self.is_complete = False
        return result

    def _locate(self, tensor: Tensor) -> tuple[Buffer | int, int]:
        if tensor.numel() == 0:
            return -1, 0
        if tensor.data_ptr() in self.inputs:
            return self.inputs[tensor.data_ptr()], 0
        if (buffer := self.buffers.get(_storage(tensor))) is None:
            self.is_complete = False
            return -1, 0
        buffer.last = len(self.launches)
        return buffer, tensor.data_ptr() - _storage(tensor)

    def add(self, compiled: Compiled, grid: tuple[int, int], arguments: Sequence[Any]) -> None:
        plain = [argument.base if isinstance(argument, TensorDescriptor) else argument for argument in arguments]
        addresses = [self._locate(argument) for argument in plain if isinstance(argument, Tensor)]
        self.launches.append((Prepared(compiled, grid, arguments), addresses))

    def finish(self, results: Sequence[Tensor]) -> Record | None:
        bases: dict[Buffer | int, tuple[int, int]] = {i: (i, 0) for i in range(-1, self.n_inputs)}
        for i, result in enumerate(results):
            if result.numel():
                buffer = self.buffers.get(_storage(result))
                if buffer is None or buffer in bases or result.nbytes != buffer.size:
                    return None
                bases[buffer] = self.n_inputs + i, 0
        used = dict.fromkeys(owner for _, addresses in self.launches for owner, _ in addresses)
        offsets, size = pack([owner for owner in used if isinstance(owner, Buffer) and owner not in bases])
        bases.update({buffer: (self.n_inputs + len(results), offset) for buffer, offset in offsets.items()})
        launches = [
            (prepared, [(bases[owner][0], bases[owner][1] + offset) for owner, offset in addresses])
            for prepared, addresses in self.launches
        ]
        outputs = [(tuple(result.shape), result.stride(), result.dtype) for result in results]
        return Record(type(results), outputs, size, launches) if self.is_complete and size <= _MOST_SCRATCH else None


_records: dict[tuple[Any, ...], Record | Literal["seen", "refused"]] = {}


def replay(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Return `function(*arguments)`, a tuple or list of new tensors. The first argument is a tensor of the matmuls."""
    inputs = [argument for argument in arguments if isinstance(argument, Tensor)]
    if not is_direct(inputs[0]) or not PLAIN_TYPES.issuperset(map(type, inputs)):
        return function(*arguments)
    key = function, precision(arguments[0]), layout_key(arguments)
    record = _records.get(key)
    if type(record) is Record:
        return record.play(inputs)
    if record is None:
        if len(_records) >= CACHED_PLANS:
            _records.clear()
        _records[key] = "seen"
    elif record == "seen":
        recorder = _Recorder(inputs)
        if len(recorder.inputs) == sum(tensor.numel() > 0 for tensor in inputs):  # else two cannot be told apart
            with recorder:
                results = function(*arguments)
            _records[key] = recorder.finish(results) or "refused"
            return results
    return function(*arguments)
