"""A router and its experts as one module."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from ._core.checks import FLOATS, check_count, check_devices, check_local, check_mask, check_memory
from ._core.dispatch import is_autocast, is_plain_eager, own_shape
from ._core.gates import Gate, apply_gate
from ._core.limits import MAX_ROWS, MAX_TOPK_EXPERTS
from ._core.rows import fill_unused
from ._core.sharding import draw_uniform, groups_beyond, is_sharded, reset_linear
from ._core.torch_private import is_in_autograd_function
from ._ops.matmul import invariant_linear
from .activations import Activation, fused_gate
from .balancing import Routed, check_counts, sum_over
from .moe import moe_experts
from .routing import GroupScore, Score, check_groups_and_scale, check_score, choose_experts, route
from .weights import QuantizableExperts, QuantizedWeights

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Exchange(Protocol):
    """What stands in for `moe_experts` after `shard_experts`."""

    def __call__(self, layer: MoE, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor: ...

    def abandon(self, layer: MoE) -> None: ...


def _is_float32(router: nn.Module) -> bool:
    """Another library may have put any module there."""
    return getattr(getattr(router, "weight", None), "dtype", None) == torch.float32


class WideLinear(nn.Linear):
    """A linear map that computes in its input's dtype, whatever that of its parameters."""

    @staticmethod
    def apply_to(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    def forward(self, input: Tensor) -> Tensor:
        return self.apply_to(input, self.weight, self.bias)


class MoE(QuantizableExperts):
    """A Mixture-of-Experts layer: `[..., hidden]` to `[..., hidden]`.

    Args:
        hidden: The width of a token.
        inner: The width inside an expert, after the activation.
        n_experts: The number of experts.
        k: The experts that each token takes.
        activation: As in `moe_experts`.
        gated: Whether the activation halves the width. False needs "relu2" or a callable.
        bias: Give the experts the biases `b_up` and `b_down`.
        router_bias: Give the router's linear map a bias.
        score: As in `topk_route`.
        normalize: As in `topk_route`.
        choice_bias: Keep a buffer `choice_bias`, `[n_experts]` of zeros, as the `bias` of `topk_route`.
        n_groups, k_groups, group_score, scale: As in `topk_route`.
        router_dtype: The dtype of the logits and the routing weights, under autocast too. The router's parameters keep
            the layer's dtype.
        shared_inner: The inner width of a shared expert, which every token takes with weight 1. 0 for none.
        batch_invariant: As in `moe_experts`, for the router and the shared expert too. It may be set at any time.

    >>> layer = MoE(hidden=16, inner=8, n_experts=4, k=2)
    >>> out, logits = layer(torch.randn(3, 5, 16), return_router_logits=True)
    >>> tuple(out.shape), tuple(logits.shape)
    ((3, 5, 16), (3, 5, 4))
    """

    choice_bias: Tensor | None
    # A module that an older release pickled lacks these.
    n_groups: int = 1
    k_groups: int | None = None
    group_score: GroupScore = "top2"
    scale: float = 1.0
    router_dtype: torch.dtype | None = None
    shared_inner: int = 0
    batch_invariant: bool = False
    exchange: Exchange | None = None

    def __init__(
        self,
        hidden: int,
        inner: int,
        n_experts: int,
        k: int,
        *,
        activation: Activation = "swiglu",
        gated: bool = True,
        bias: bool = False,
        router_bias: bool = False,
        score: Score = "softmax",
        normalize: bool = True,
        choice_bias: bool = False,
        n_groups: int = 1,
        k_groups: int | None = None,
        group_score: GroupScore = "top2",
        scale: float = 1.0,
        router_dtype: torch.dtype | None = None,
        shared_inner: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        self.hidden = check_count("hidden", hidden, 1, MAX_ROWS)
        self.inner = check_count("inner", inner, 1, MAX_ROWS)
        self.n_experts = check_count("n_experts", n_experts, 1, MAX_TOPK_EXPERTS)
        self.k = check_count("k", k, 1, n_experts)
        check_score(score)
        gate = fused_gate(activation)
        if gate is not None and bool(gated) != (gate.n_parts == 2):
            raise ValueError(f"gated: expected {not gated} for the activation {activation!r}, got {gated}")
        if k == 1 and normalize and n_experts > 1:
            message = "with k=1 and normalize=True every weight is 1, so the router cannot learn from the output"
            warnings.warn(f"{message}: pass normalize=False", stacklevel=2)
        self.activation, self.score, self.normalize = activation, score, normalize
        self.scale, self.n_groups, *_ = check_groups_and_scale(n_experts, k, n_groups, k_groups, group_score, scale)
        self.k_groups, self.group_score = k_groups, group_score
        if router_dtype not in (None, *FLOATS):
            raise TypeError(f"router_dtype: expected None or one of {FLOATS}, got {router_dtype!r}")
        self.router_dtype, self.batch_invariant = router_dtype, batch_invariant
        self.shared_inner = check_count("shared_inner", shared_inner, 0, MAX_ROWS)

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        width = 2 * inner if gated else inner
        self.router = (WideLinear if router_dtype else nn.Linear)(hidden, n_experts, bias=router_bias, **factory)
        self.w_up = nn.Parameter(torch.empty(n_experts, hidden, width, **factory))
        self.w_down = nn.Parameter(torch.empty(n_experts, inner, hidden, **factory))
        self.b_up = nn.Parameter(torch.empty(n_experts, width, **factory)) if bias else None
        self.b_down = nn.Parameter(torch.empty(n_experts, hidden, **factory)) if bias else None
        if shared_inner:
            self.shared_up = nn.Linear(hidden, shared_inner * (width // inner), bias=bias, **factory)
            self.shared_down = nn.Linear(shared_inner, hidden, bias=bias, **factory)
        shift = torch.empty(n_experts, device=device, dtype=torch.float32) if choice_bias else None
        self.register_buffer("choice_bias", shift)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise each expert as `nn.Linear` would. The router and the shared expert reset themselves.

        On a sharded layer it resets those too, and all ranks must call it. They may be seeded in any way.
        """
        for name in ("w_up", "b_up", "w_down", "b_down", "choice_bias"):
            self._reset(name)
        for child in self.children():
            if isinstance(child, nn.Linear) and is_sharded(child.weight):
                reset_linear(child)

    def _reset(self, name: str) -> None:
        if not isinstance(tensor := getattr(self, name), Tensor):
            return
        if name == "choice_bias":
            nn.init.zeros_(tensor)  # transformers makes `nn.init` spare what it has loaded
        elif name in ("w_up", "b_up", "w_down", "b_down"):
            draw_uniform(tensor, (self.hidden if name.endswith("up") else self.inner) ** -0.5)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MoE:
        """Keep `choice_bias` in float32 through `.to(dtype)`: its small updates would be lost in 16 bits."""
        before = self.choice_bias
        super()._apply(fn, recurse)
        after = self.choice_bias
        if before is not None and after is not None and after.dtype not in (before.dtype, torch.float32):
            self.choice_bias = before.to(after.device)
        return self

    def _before_load(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Load `choice_bias` in float32: `assign=True` would keep the file's dtype, and a copy a loader's."""
        key = f"{prefix}choice_bias"
        if self.choice_bias is not None and isinstance(state_dict.get(key), Tensor):
            self.choice_bias, state_dict[key] = self.choice_bias.float(), state_dict[key].float()

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, return_router_logits: bool = False, return_routed: bool = False
    ) -> Tensor | tuple[Tensor, Tensor] | tuple[Tensor, Routed]:
        """Return the output, which has the shape of `x`.

        Args:
            x: `[..., hidden]`.
            mask: `[...]`, false or 0 for padding. Such a token may be NaN: it goes to no routed expert, gives zeros,
                and reaches no gradient or statistic.
            return_router_logits: Also return the logits, `[..., n_experts]`.
            return_routed: Also return a `Routed`, which has the logits, the experts' load and the losses on them.
        """
        w_up, choice_bias = self.w_up, self.choice_bias
        try:
            self._check(x, w_up, choice_bias)
            if return_router_logits and return_routed:
                raise ValueError("return_router_logits: expected False with return_routed, which has them, got True")
            mask = None if mask is None else check_mask(mask, x)
        except (TypeError, ValueError):
            if self.exchange is not None:
                self.exchange.abandon(self)
            raise
        tokens = x if x.dim() == 2 else x.reshape(-1, self.hidden)
        if mask is not None:
            tokens = torch.where(mask, tokens, 0)
        logits = shaped_logits = self._logits(tokens)
        if return_router_logits or return_routed:
            logits = logits if mask is None else torch.where(mask, logits, 0)
            shaped_logits = own_shape(logits, (*x.shape[:-1], self.n_experts))
            logits = shaped_logits.view(-1, self.n_experts)  # so that autograd notices a write to what it saves
        weights, expert_ids = choose_experts(
            logits, self.k, score=self.score, normalize=self.normalize, bias=choice_bias,
            n_groups=self.n_groups, k_groups=self.k_groups, group_score=self.group_score, scale=self.scale,
            batch_invariant=self.batch_invariant,
        )  # fmt: skip
        if mask is not None:
            expert_ids = torch.where(mask, expert_ids, -1)
        if self.exchange is None:
            out = moe_experts(
                tokens, expert_ids, weights, w_up, self.w_down, b_up=self.b_up, b_down=self.b_down,
                activation=self.activation, batch_invariant=self.batch_invariant,
            )  # fmt: skip
        else:
            out = self.exchange(self, tokens, expert_ids, weights)
        if self.shared_inner:
            out = out + self._shared(tokens, mask)
        out = own_shape(out, x.shape)
        if return_routed:
            counts = route(expert_ids, self.n_experts).metadata.slice_sizes.long()
            routed = Routed(shaped_logits, expert_ids.view(*x.shape[:-1], self.k), counts, self.score == "sigmoid")
            if is_in_autograd_function() and not shaped_logits.requires_grad:
                routed._is_cut_off = True
            return out, routed
        return (out, shaped_logits) if return_router_logits else out

    def _check(self, x: Tensor, w_up: Tensor | QuantizedWeights, choice_bias: Tensor | None) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"x: expected a torch.Tensor, got {type(x).__name__}")
        if x.dim() == 0 or x.shape[-1] != self.hidden:
            raise ValueError(f"x: expected shape [..., {self.hidden}], got {list(x.shape)}")
        w_up, dtype = (w_up, w_up.dtype) if isinstance(w_up, Tensor) else (w_up.values, self._dtype_if_packed(x))
        # Before the router, whose matmul would fail on a sharded layer with no useful word.
        if is_plain_eager(w_up):
            check_memory("w_up", w_up)
        elif self.exchange is None:
            check_local("w_up", w_up)
        check_devices("the layer", w_up, x=x)
        if x.dtype != dtype and not is_autocast(x):
            raise TypeError(f"x: expected {dtype}, the layer's dtype, got {x.dtype}")
        if choice_bias is not None and choice_bias.dtype.itemsize < 4:
            raise TypeError(
                f"choice_bias: expected torch.float32, got {choice_bias.dtype}. A loader has rounded it, which changes "
                "the choice of experts: load the layer without a dtype and then call .to(dtype), which leaves it alone"
            )
        if self.batch_invariant:
            for name in ("router", "shared_up", "shared_down") if self.shared_inner else ("router",):
                linear = getattr(self, name)
                if type(linear) not in (nn.Linear, WideLinear):
                    raise ValueError(f"batch_invariant: expected a plain linear map as {name}, and no shard_experts")
                if linear._forward_pre_hooks or linear._forward_hooks:
                    raise ValueError(
                        f"batch_invariant: expected no forward hook on {name}, which is not called, got one"
                    )

    def _dtype_if_packed(self, x: Tensor) -> torch.dtype:
        """Packed matrices serve any dtype, but the layer's plain linear maps may not."""
        if self.shared_inner and type(self.shared_up) is nn.Linear:
            return self.shared_up.weight.dtype
        if type(self.router) is nn.Linear and not (x.dtype.itemsize == 2 and _is_float32(self.router)):
            return self.router.weight.dtype
        return x.dtype

    def _logits(self, tokens: Tensor) -> Tensor:
        linear, dtype = self.router, self.router_dtype
        if dtype is None and tokens.dtype.itemsize == 2 and _is_float32(linear) and not is_autocast(tokens):
            dtype = torch.float32  # as after `layer.router.float()`
        router: Callable[[Tensor], Tensor] = linear
        if self.batch_invariant:
            router = functools.partial(invariant_linear, w=linear.weight, bias=linear.bias)
        if dtype is None:
            return router(tokens)
        if tokens.is_meta:  # which has no autocast to turn off
            return router(tokens.to(dtype))
        with torch.autocast(tokens.device.type, enabled=False):
            return router(tokens.to(dtype))

    def _shared(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        if self.batch_invariant:
            up, down = self.shared_up, self.shared_down
            ones = tokens.new_ones((tokens.shape[0], 1), dtype=torch.float32)
            ids = torch.zeros_like(ones, dtype=torch.int32) if mask is None else mask.int() - 1
            b_up, b_down = [None if linear.bias is None else linear.bias[None] for linear in (up, down)]
            matrices = up.weight.T[None], down.weight.T[None]
            return moe_experts(
                tokens, ids, ones, *matrices, b_up=b_up, b_down=b_down, activation=self.activation, batch_invariant=True
            )
        pre, activation = self.shared_up(tokens), self.activation
        if isinstance(activation, str):
            hidden = apply_gate(pre, Gate(activation))
        else:
            hidden = activation(pre if mask is None else fill_unused(pre, mask))
        out = self.shared_down(hidden.type_as(pre))
        return out if mask is None else torch.where(mask, out, 0)

    @torch.no_grad()
    def update_choice_bias(self, counts: Tensor, rate: float = 1e-3, *, group: ProcessGroup | None = None) -> None:
        """Balance without a loss, as DeepSeek-V3 does: move each expert's bias by `rate` towards the mean load.

        Call it once for each step, after the last backward pass. The host does not wait.

        Args:
            counts: `[n_experts]`: `Routed.counts`, summed over the step's micro-batches.
            rate: The size of the move.
            group: Sum `counts` over this process group, so that all of its ranks keep the same bias. On a sharded layer
                they are summed over its mesh in any case, so all of those ranks must call this.
        """
        bias = self.choice_bias
        if bias is None or bias.dtype.itemsize < 4:
            got = "none: pass choice_bias=True" if bias is None else f"{bias.dtype}, which would lose the update"
            raise ValueError(f"choice_bias: expected a torch.float32 buffer, got {got}")
        if not 0 <= rate < 1e38:
            raise ValueError(f"rate: expected a finite number of at least 0, got {rate}")
        total = sum_over(group, check_counts(counts, self.n_experts, bias))
        # A rank's counts may be summed more than once, but then all are, which changes no sign.
        for other in groups_beyond(group, self):
            total = sum_over(other, total)
        bias += rate * (total.sum() - self.n_experts * total).sign()

    def extra_repr(self) -> str:
        return f"hidden={self.hidden}, inner={self.inner}, n_experts={self.n_experts}, k={self.k}"
