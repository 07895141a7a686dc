"""One quantizer for every format. It lets transformers load the packed tensors as if the file held them as they are."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device
from transformers.integrations.finegrained_fp8 import FP8Embedding, replace_with_fp8_embedding
from transformers.modeling_utils import load_state_dict
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..checkpoints import Fetch, FileTensor, Header, Stack, header_of, is_cache_scale, open_tensors, read_recipe
from .callers import caller_locals
from .experts import NAME, is_experts, require_our_experts
from .linear import PackedLinear
from .packed import ENDINGS, pack, packed_weights, packings, stored
from .placement import Placement, place
from .saving import Remainder, file_tensors

logger = logging.getLogger("safe_ragged")


class SavedConfig(QuantizationConfigMixin):
    """The fields as the checkpoint has them. transformers' own classes drop some, and need their makers' libraries."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update({"quant_method": "modelopt"} | copy.deepcopy(fields))


@dataclass(frozen=True)
class Deferred:
    """To transformers' loader, a slice of a safetensors file: it is computed when it is indexed."""

    header: Header
    compute: Callable[[], Tensor]

    def get_shape(self) -> list[int]:
        return list(self.header.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self.compute() if index is ... else self.compute()[index].clone()


def tensors_in(files: Sequence[str], weights_only: bool = True) -> dict[str, FileTensor | Tensor]:
    """With no values read. Those of a pickle are on the meta device."""
    tensors: dict[str, FileTensor | Tensor] = {}
    for file in files:
        is_pickle = not str(file).endswith(".safetensors")
        tensors |= load_state_dict(file, "meta", weights_only) if is_pickle else open_tensors(file)
    return tensors


def headers_of(tensors: Mapping[str, object]) -> dict[str, Header]:
    return {
        key: tensor.header if isinstance(tensor, FileTensor) else header_of(tensor)
        for key, tensor in tensors.items()
        if isinstance(tensor, (FileTensor, Tensor))
    }


def _owner(model: nn.Module, key: str) -> tuple[Any, str]:
    path, _, name = key.rpartition(".")
    return model.get_submodule(path), name


class PackedQuantizer(HfQuantizer):
    """It needs no GPU, no kernel from the Hub, and no library of a format's makers."""

    is_trainable = is_compileable = True
    is_qat_trainable = True  # or else `Trainer` refuses a model that has no adapter

    def __init__(self, config: SavedConfig) -> None:
        super().__init__(config, pre_quantized=True)
        self.recipe = read_recipe(config.to_dict())
        self.expands = bool(getattr(config, "dequantize", False))
        self.remainder = Remainder()
        self.placement: Placement | None = None
        self._waiting: tuple[nn.Module, Sequence[str] | None] | None = None
        self._in_files: dict[str, FileTensor] = {}

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        model.quantization_method = NAME  # under "gptq", transformers refuses casts, and PEFT calls for gptqmodel
        if (tables := getattr(self.quantization_config, "modules_to_convert", None)) and not self.expands:
            replace_with_fp8_embedding(model, tables)
        self._waiting = model, checkpoint_files

    def update_weight_conversions(self, conversions: list[Any], *others: Any) -> list[Any]:
        """The first call that knows a user's `key_mapping`, and the last before sizes decide the devices."""
        if self._waiting is not None:
            (model, files), self._waiting = self._waiting, None
            if files:
                tensors = tensors_in(files)
                self._in_files = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, FileTensor)}
                self.prepare(model, conversions, headers_of(tensors))
        return conversions

    def _place(self, model: nn.Module, conversions: Sequence[Any], headers: Mapping[str, Header]) -> Placement:
        return place(model, conversions, headers, self.recipe)

    def prepare(self, model: Any, conversions: Sequence[Any], headers: Mapping[str, Header]) -> None:
        """Give the model empty packed tensors in the place of its quantised matrices."""
        self.placement = self._place(model, conversions, headers)
        if self.expands:
            return
        expanded = [matrix.name for matrix in self.placement.loose.values()]
        for key, stack in self.placement.stacks.items():
            stack.check_alike()
            module, name = _owner(model, key)
            if stack.packing is None and stack.first.format != "dense":
                expanded.append(key)
                continue
            module._stacks, module._loaded_as = {**getattr(module, "_stacks", {}), name: stack}, key.rpartition(".")[0]
            if stack.packing is not None:
                _pack(module, name, stack)
        if expanded:
            logger.warning("These load dense, as no kernel reads them: %s, of %d", expanded[:3], len(expanded))

    def _fetch(self, tensors: Mapping[str, Any], device_map: Any) -> Fetch:
        return lambda key: tensors[key][...]

    def substitute(self, model: Any, tensors: Mapping[str, Any], device_map: Any) -> dict[str, Any]:
        """The file's tensors, with what the model's parameters take in the place of those of the placed matrices."""
        assert self.placement is not None
        placement, fetch = self.placement, self._fetch({**tensors, **self._in_files}, device_map)
        for key in placement.idle_biases:
            if fetch(key).any():
                raise ValueError(f"{key}: expected none or zeros, since the model's layer has no bias, got others")
        ours: dict[str, Deferred] = {}
        taken, kept = set(placement.idle_biases), list(placement.idle_biases)
        for key, stack in placement.stacks.items():
            ours |= _deferred(model, key, stack, fetch, device_map)
            has_bias = f"{key}_bias" in ours
            for matrix in stack.matrices:
                taken.update(k for role, k in matrix.keys.items() if role != "bias" or has_bias)
                if packings(_owner(model, key)[0]):
                    is_idle = {"unused": True, "input_scales": matrix.rounding != "static"}
                    kept += [k for role, k in matrix.keys.items() if is_idle.get(role)]
        for key, matrix in placement.loose.items():
            taken.update(k for role, k in matrix.keys.items() if role != "bias")
            ours[key] = _expanded(Stack(((matrix,),)), fetch, matrix.shape[len(matrix.headers["values"].shape) < 3 :])
        own_keys = model.state_dict().keys()  # a few models have parameters with such names
        own_endings = {key.rpartition(".")[2] for key in own_keys if is_cache_scale(key)}
        of_cache = [key for key in tensors if is_cache_scale(key) and key.rpartition(".")[2] not in own_endings]
        taken.update(of_cache)
        if not self.expands:
            self.remainder = Remainder.of(kept, of_cache, placement.loose, fetch)
        return {key: tensor for key, tensor in tensors.items() if key not in taken} | ours

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        self.placement, self._in_files = None, {}
        for module in model.modules():
            for name in packings(module) if is_experts(module) else ():
                del module.__dict__[name]

    def remove_quantization_config(self, model: Any) -> None:
        super().remove_quantization_config(model)
        vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        # The result replaces the `state_dict` that `save_pretrained` was given, such as one gathered from shards.
        state = caller_locals("transformers.modeling_utils", "save_directory").get("state_dict")
        if getattr(model, "_hf_peft_config_loaded", False):
            return state, {}
        return file_tensors(model, model.state_dict() if state is None else state, self.remainder), {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        # The config has the dtype from before any cast, and `model.dtype` may be that of an embedding in FP8.
        floats = (p.dtype for p in model.parameters() if p.is_floating_point() and p.element_size() > 1)
        return super().dequantize(model, dtype or next(floats))

    def _dequantize(self, model: Any, dtype: torch.dtype) -> Any:
        for module in model.modules():
            _unpack(module, dtype)
        return model


def _pack(module: Any, name: str, stack: Stack) -> None:
    dense = getattr(module, name)
    if is_experts(module) and not packings(module):
        module._guard = module.register_forward_pre_hook(require_our_experts).id
    pack(module, name, stack)
    if is_experts(module):  # until the load ends, for the model's code that draws each matrix that was not loaded
        dense._is_hf_initialized = True
        module.__dict__[name] = dense
    else:
        module._dense_class, module.__class__, module.compute_dtype = type(module), PackedLinear, dense.dtype


def _unpack(module: Any, dtype: torch.dtype) -> None:
    own = vars(module)
    if isinstance(module, FP8Embedding):
        table = module.weight.detach().to(dtype).mul_(module._parameters.pop("weight_scale").detach())
        module.__class__, module.weight = nn.Embedding, nn.Parameter(table)
    dense = {name: packed_weights(module, name).dequantize(dtype) for name in packings(module)}
    if isinstance(module, PackedLinear):
        module.__class__, dense = own.pop("_dense_class"), {"weight": dense["weight"][0]}
        del module.compute_dtype
    for name, w in dense.items():
        for role in module._packings[name].headers:
            delattr(module, name + ENDINGS[role])
        w = w if getattr(module, "is_transposed", False) else w.mT
        module.register_parameter(name, nn.Parameter(w.contiguous()))
    if dense and is_experts(module):
        del module._forward_pre_hooks[own.pop("_guard")]
        # PEFT nests its wrappers in the order of the parameters, and an adapter's keys spell the nesting.
        module._parameters = dict(sorted(module._parameters.items(), key=lambda item: ("down" in item[0], item[0])))
    for name in ("_packings", "_stacks", "_loaded_as"):
        own.pop(name, None)


def _expanded(stack: Stack, fetch: Fetch, shape: tuple[int, ...]) -> Deferred:
    return Deferred(Header(shape, torch.float32), lambda: stack.read_dense(fetch, torch.float32).view(shape))


def _deferred(model: nn.Module, key: str, stack: Stack, fetch: Fetch, device_map: Any) -> dict[str, Deferred]:
    """What fills the parameters of one matrix, by their keys. Each is put together on its own device."""
    module, name = _owner(model, key)

    def read(role: Any, device: Any) -> Tensor:
        return stored(module, stack.read(role, fetch, device))

    def read_dense(device: Any) -> Tensor:
        dense = stack.read_dense(fetch, getattr(module, name).dtype, device)
        return dense[0] if isinstance(module, nn.Linear) else dense.mT.contiguous() if module.is_transposed else dense

    readers: dict[str, Callable[[Any], Tensor]] = {"": read_dense}
    if name in packings(module):
        readers = {ENDINGS[role]: functools.partial(read, role) for role in module._packings[name].headers}
    if is_experts(module) and module.has_bias and "bias" in stack.first.keys:
        readers["_bias"] = functools.partial(stack.read_bias, fetch, getattr(module, f"{name}_bias").dtype)
    return {
        key + ending: Deferred(
            header_of(getattr(module, name + ending)),
            functools.partial(reader, get_device(device_map or {"": "cpu"}, key + ending, valid_torch_device=True)),
        )
        for ending, reader in readers.items()
    }
