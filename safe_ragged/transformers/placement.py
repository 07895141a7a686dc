"""Where in a model each of a checkpoint's matrices belongs, by transformers' own renamings."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from ..checkpoints import Group, Header, Matrix, Recipe, Stack, dense_matrix, find_matrices, is_quantized_dtype, resolve
from ..checkpoints.names import OF_ONE_EXPERT
from .experts import is_experts, up_name
from .own_state import own_stack
from .packed import ENDINGS

_STACKING = (["MergeModulelist(0)"], ["MergeModulelist(0)", "Concatenate(1)"])
OF_FUSED_EXPERTS: tuple[list[str], ...] = ([], ["Transpose()"], ["Concatenate(1)"], ["Interleave(1)"])
"""The conversions that we follow, of tensors that hold every expert."""


class Target(NamedTuple):
    """The parameter to which transformers sends a key."""

    key: str
    converter: Any = None
    part: int = 0
    """Which of the converter's sources the key is."""

    @property
    def keys(self) -> list[str]:
        """All that it fills, if the converter splits it."""
        first, *others = getattr(self.converter, "target_patterns", [""])
        return [self.key, *(self.key.replace(first, other) for other in others)]

    @property
    def operations(self) -> list[str]:
        return [f"{type(op).__name__}({getattr(op, 'dim', '')})" for op in getattr(self.converter, "operations", ())]


class Renamer:
    def __init__(self, model: Any, conversions: Sequence[Any]) -> None:
        conversions = copy.deepcopy(list(conversions))  # each notes that it was used, and some what they have seen
        self.renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self.converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self.by_source = {source: each for each in self.converters for source in each.source_patterns}
        self.prefix, self.state = model.base_model_prefix, model.state_dict()

    def with_prefix(self, key: str) -> str:
        return rename_source_key(key, [], [], self.prefix, self.state)[0]

    def target(self, key: str) -> Target:
        renamed, source = rename_source_key(key, self.renamings, self.converters, self.prefix, self.state)
        if renamed not in self.state and key in self.state:
            return Target(key)
        if source is None:
            return Target(renamed)
        return Target(renamed, self.by_source[source], self.by_source[source].source_patterns.index(source))


@dataclass
class Placement:
    stacks: dict[str, Stack] = field(default_factory=dict)
    """By the key of the model's matrix."""
    loose: dict[str, Matrix] = field(default_factory=dict)
    """Those that no module of ours can take, such as a router, by the key that they would have in a dense file."""
    idle_biases: list[str] = field(default_factory=list)
    """The keys of biases that the model has no place for. GPTQ writes zeros for those."""


def matrix_shape(module: Any, name: str) -> tuple[int, int, int]:
    """`(experts, out, in)` of dense experts."""
    n_experts, first, second = getattr(module, name).shape
    return (n_experts, second, first) if module.is_transposed else (n_experts, first, second)


def is_stored_transposed(experts: Any, target: Target, header: Header | None) -> bool:
    """Whether the file has their matrices as `[experts, in, out]`."""
    if target.operations != ["Transpose()"]:
        return experts.is_transposed
    # With `check_dims`, transformers transposes only what does not fit.
    fits = header is not None and header.shape == getattr(experts, target.key.rpartition(".")[2]).shape
    return experts.is_transposed == (fits and target.converter.operations[0].check_dims)


class _Placer:
    def __init__(self, model: Any, conversions: Sequence[Any], headers: Mapping[str, Header], recipe: Recipe) -> None:
        self.renamer, self.headers, self.recipe = Renamer(model, conversions), headers, recipe
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self.tied = {*model.all_tied_weights_keys.keys(), *model.all_tied_weights_keys.values()}
        self.placement = Placement()
        self.found: dict[str, dict[tuple[int, int], Matrix]] = defaultdict(dict)

    def _owner(self, key: str) -> tuple[Any, str]:
        path, _, name = key.rpartition(".")
        return self.modules.get(path), name

    def _is_of_experts(self, key: str) -> bool:
        module, name = self._owner(key)
        return is_experts(module) and name in (up_name(module), "down_proj") and key in self.renamer.state

    def _place_of_expert(self, dense_key: str, target: Target) -> tuple[str, int, int] | None:
        """The model's key, the expert and the part, if the key is that of one expert's matrix."""
        if target.operations in _STACKING and self._is_of_experts(target.key):
            match = OF_ONE_EXPERT.fullmatch(dense_key)
            return match and (target.key, int(match[2]), target.part)
        # llm-compressor gives these names to the experts of every family, and transformers knows them only for some.
        if (match := OF_ONE_EXPERT.fullmatch(target.key)) and match[3] in ("gate_proj", "up_proj", "down_proj"):
            for name in [match[3]] if match[3] == "down_proj" else ["gate_up_proj", match[3]]:
                if self._is_of_experts(key := self.renamer.with_prefix(f"{match[1]}.{name}")):
                    return key, int(match[2]), int(name == "gate_up_proj" and match[3] == "up_proj")
        return None

    def _note(self, key: str, expert: int, part: int, matrix: Matrix) -> None:
        if (other := self.found[key].setdefault((expert, part), matrix)) is not matrix:
            raise ValueError(f"{matrix.keys['values']}: expected one matrix for its place, got {other.name} too")

    def _of_one_expert(self, name: str, group: Group | None, key: str, expert: int, part: int) -> None:
        module, own_name = self._owner(key)
        n_experts, n_out, n_in = matrix_shape(module, own_name)
        shape = n_out // (2 if own_name == "gate_up_proj" else 1), n_in
        if expert >= n_experts:
            raise ValueError(f"{name}: expected only the model's {n_experts} experts, got this one")
        projection = ("gate_proj", "up_proj")[part] if own_name == "gate_up_proj" else own_name
        stem = f"{key.rpartition('.')[0]}.{expert}"
        aliases = f"{stem}.{projection}", f"{stem}.{name.rpartition('.')[2]}"
        if group is None:
            self._note(key, expert, part, dense_matrix(name, self.headers, shape))
        else:
            self._note(key, expert, part, resolve(group, self.headers, self.recipe, aliases, shape))

    def _of_all_experts(self, group: Group, target: Target) -> None:
        module, name = self._owner(target.key)
        n_experts, n_out, n_in = matrix_shape(module, name)
        shape = n_out // (2 if target.operations == ["Concatenate(1)"] else 1), n_in
        values = self.headers.get(group.dense_key)
        is_transposed = f"{group.name}_blocks" not in self.headers and is_stored_transposed(module, target, values)
        matrix = resolve(group, self.headers, self.recipe, [target.key], shape, is_transposed)
        if matrix.shape[0] != n_experts:
            raise ValueError(f"{matrix.keys['values']}: expected {n_experts} experts, got {matrix.shape[0]}")
        if target.operations != ["Interleave(1)"]:
            self._note(target.key, -1, target.part, matrix)
        elif matrix.block[0] == 1 and not is_transposed:
            self._note(target.key, -1, target.part, replace(matrix, is_interleaved=True))
        else:
            self._of_another_layer(group, target)

    def _of_another_layer(self, group: Group, target: Target) -> None:
        module, name = self._owner(target.key)
        shape = None if target.converter else self.renamer.state[target.key].shape[-2:]
        matrix = resolve(group, self.headers, self.recipe, [target.key.removesuffix(".weight")], shape)
        if "bias" in matrix.keys and self.renamer.target(matrix.keys["bias"]).key not in self.renamer.state:
            self.placement.idle_biases.append(matrix.keys["bias"])
        stack = Stack(((matrix,),))
        is_plain = name == "weight" and target.converter is None and target.key not in self.tied
        if is_plain and stack.packing is not None and _can_be_packed(module, stack):
            self.placement.stacks[target.key] = stack
        else:
            self.placement.loose[group.dense_key] = matrix

    def place_own(self, file_key: str) -> None:
        """If the matrix with this key comes from a packed model's `state_dict`."""
        module, name = self._owner(key := self.renamer.with_prefix(file_key))
        if self._is_of_experts(key):
            shape = matrix_shape(module, name)
        elif isinstance(module, nn.Linear) and name == "weight" and key not in self.tied:
            shape = 1, module.out_features, module.in_features
        else:
            return
        stack = own_stack(module, file_key, shape, self.headers, self.recipe)
        if stack is not None and (is_experts(module) or _can_be_packed(module, stack)):
            self.placement.stacks[key] = stack

    def place(self, name: str, group: Group | None) -> None:
        dense_key = group.dense_key if group else f"{name}.weight"
        target = self.renamer.target(dense_key)
        if place := self._place_of_expert(dense_key, target):
            self._of_one_expert(name, group, *place)
        elif group is None or target.key not in self.renamer.state:
            return  # transformers loads it, or this model leaves it out; the audit tells if that is sound
        elif self._is_of_experts(target.key) and target.operations in OF_FUSED_EXPERTS:
            self._of_all_experts(group, target)
        elif not is_quantized_dtype(self.renamer.state[target.key].dtype):  # or else the model reads it as it is
            self._of_another_layer(group, target)

    def stack(self, key: str) -> None:
        (module, name), found = self._owner(key), self.found[key]
        n_experts, n_out, _ = matrix_shape(module, name)
        some = next(iter(found.values()))
        experts = [-1] if min(found)[0] < 0 else range(n_experts)
        parts = range(n_out // some.shape[1])
        places = [(expert, part) for expert in experts for part in parts]
        if (place := min(found.keys() ^ places, default=None)) is not None:
            projection = ("gate_proj", "up_proj")[place[1]] if name == "gate_up_proj" else name
            raise ValueError(
                f"{key.rpartition('.')[0]}.{max(place[0], 0)}.{projection}.weight: expected once in the checkpoint, "
                f"beside {some.keys['values']}, got {'two' if place in found else 'none'}"
            )
        rows = tuple(tuple(found[expert, part] for part in parts) for expert in experts)
        stack = self.placement.stacks[key] = Stack(rows, interleaved=len(parts) > 1 and not module.is_concatenated)
        with_bias = [matrix for matrix in stack.matrices if "bias" in matrix.keys]
        if not module.has_bias:
            self.placement.idle_biases += [matrix.keys["bias"] for matrix in with_bias]
        elif with_bias:
            for matrix in stack.matrices:
                if (got := matrix.headers.get("bias")) is None or got.shape[-1:] != matrix.shape[1:2]:
                    raise ValueError(f"{matrix.name}.bias: expected [{matrix.shape[1]}] in the checkpoint, got {got}")


def _can_be_packed(module: Any, stack: Stack) -> bool:
    """A subclass has a forward pass of its own. That of DeepSeek-V4's grouped layers is known."""
    if type(module).__name__.endswith("GroupedLinear") and hasattr(module, "n_groups"):
        n_out = module.out_features // module.n_groups
        return n_out % (8 if stack.first.has_zero_points else stack.block[0]) == 0
    return type(module) is nn.Linear


def place(model: Any, conversions: Sequence[Any], headers: Mapping[str, Header], recipe: Recipe) -> Placement:
    """Place every quantised matrix that the dense `model` has, and the dense ones of single experts."""
    placer = _Placer(model, conversions, headers, recipe)
    for key in headers:
        if key.endswith(ENDINGS["values"]):
            placer.place_own(key.removesuffix(ENDINGS["values"]))
    own = {key for stack in placer.placement.stacks.values() for key in stack.first.keys.values()}
    groups: dict[str, Group | None] = {
        key.removesuffix(".weight"): None
        for key, header in headers.items()
        if len(header.shape) == 2 and OF_ONE_EXPERT.fullmatch(key)
    }
    groups |= {group.name: group for group in find_matrices({k: h for k, h in headers.items() if k not in own})}
    for name in sorted(groups, key=dot_natural_key):
        placer.place(name, groups[name])
    for key in placer.found:
        placer.stack(key)
    return placer.placement
