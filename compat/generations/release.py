"""What all releases share: a matmul and `swiglu`, which are upstream's own in eager mode and opaque when traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from safe_ragged._core.dispatch import is_plain_eager
from safe_ragged.routing import Routing

from .. import opaque, results, settings, slots
from ..installation import Arguments, Installation, Served, data_of

SWIGLU = Served("swiglu", "a alpha precision_config routing_data")


def with_shape(wrapper: Any, n_rows: int | Tensor, n_columns: int) -> Any:
    """Give a wrapper its shape after the fact, since its constructor refuses the symbolic sizes of an export."""
    wrapper.shape, wrapper.shape_max = [n_rows, n_columns], [wrapper.storage.data.shape[0], n_columns]
    return wrapper


class Release(Installation):
    """An installation that is upstream. A subclass has a method for each name in `served`."""

    matmul_name: ClassVar[str]
    """The function, and its module."""
    matmul_input: ClassVar[str]
    matmul_output: ClassVar[str]
    output_scale: ClassVar[str]
    """The field of `PrecisionConfig` that takes the MX scales of the result."""
    untraceable: ClassVar[tuple[str, ...]] = ()
    """Functions that are not served, and whose kernels write to views of padded buffers, as "module:name"."""

    def load(self) -> None:
        super().load()
        if self.matmul_name in self.functions:
            self.settings = settings.find(self.package, self.matmul_name)

    def matmul_shape(self, arguments: Arguments) -> list[int]:
        """`[rows, columns]`, or `[batch, rows, columns]` for batched operands and a ragged inner dimension."""
        raise NotImplementedError

    def bit_matrix(self, words: Tensor, n_rows: int | Tensor, n_experts: int) -> Any:
        """Upstream's wrapper around the result of `slots.bit_words`, of which `n_rows` rows are in use."""
        raise NotImplementedError

    def torch_dtype(self, dtype: Any) -> torch.dtype:
        """PyTorch's name for the dtype of a wrapper."""
        return dtype

    def update_config(self, config: Any, epilogue: Any) -> None:
        """Set the fields that upstream's matmul sets. Inside the operator it meets only a copy of the object."""

    def constructors(self) -> Iterator[tuple[type, Callable[..., None]]]:
        """Each class whose constructor launches kernels, with one that can be traced."""
        return iter(())

    def mask_of(self, choice: slots.Choice, ids: Tensor, routing: Routing) -> Any:
        """The bit matrix of a result of `slots.choose`. A compiler drops this work if nothing reads the bits."""
        n_tokens, n_experts = choice.logits.shape
        words = slots.bit_words(ids, routing.row_indx, n_experts)
        return self.bit_matrix(words, n_tokens if choice.n_rows is None else choice.n_rows, n_experts)

    def swiglu(self, a: Tensor, **options: Any) -> Tensor:
        arguments = {"a": a.contiguous()} | options  # the kernel does not look at strides
        if is_plain_eager(a):
            return self.functions["swiglu"](**arguments)
        return opaque.call(self, "swiglu", arguments)[0]

    def multiply(self, arguments: Arguments) -> Tensor:
        """Serve the matmul."""
        if is_plain_eager(data_of(arguments[self.matmul_input])):
            return self.functions[self.matmul_name](**arguments)
        fresh = opaque.call(self, self.matmul_name, arguments)
        if "precision_config" in arguments:
            self.update_config(arguments["precision_config"], arguments.get("epilogue"))
        return fresh[0] if fresh else arguments[self.matmul_output].view(self.matmul_shape(arguments))

    def empty_results(self, name: str, arguments: Arguments) -> list[Tensor]:
        """The tensors that `run` returns, without running anything."""
        if name != self.matmul_name:
            return {"reduce": results.empty_reduce, "swiglu": results.empty_swiglu}[name](arguments)
        if self.matmul_output in arguments:
            return []
        rows = arguments[self.matmul_input]
        dtype = getattr(arguments.get("precision_config"), "out_dtype", None) or rows.dtype
        return [data_of(rows).new_empty(self.matmul_shape(arguments), dtype=self.torch_dtype(dtype))]

    def run(self, name: str, arguments: Arguments) -> list[Tensor]:
        """Call upstream's function `name`, and return its results without None and without a caller's buffer."""
        if name != self.matmul_name:
            result = self.functions[name](**arguments)
            tensors = result if isinstance(result, tuple) else (result,)
            return [tensor for tensor in (tensors[1:] if "y" in arguments else tensors) if tensor is not None]
        config = arguments.get("precision_config")
        scales = data_of(getattr(config, self.output_scale, None))
        product = self.functions[name](**arguments)
        if scales is not None:
            self._collect_scales(scales, data_of(getattr(config, self.output_scale)))
        # Upstream drops a batch of 1 if the result is empty.
        return [] if self.matmul_output in arguments else [product.view(self.matmul_shape(arguments))]

    def _collect_scales(self, buffer: Tensor, written: Tensor) -> None:
        """Where 3.6 and 3.7 end with a sum, they put new scales into the config instead of filling the buffer."""
        if written.data_ptr() == buffer.data_ptr():
            return
        if written.numel() != buffer.numel():
            raise ValueError(f"{self.output_scale}: expected shape {list(written.shape)}, got {list(buffer.shape)}")
        buffer.view(written.dtype).copy_(written.view(buffer.shape))
