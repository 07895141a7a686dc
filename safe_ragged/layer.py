"""A router and its experts as one module."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .activations import Activation, fused_gate
from .checks import check_count, check_devices, check_local, check_memory
from .dispatch import is_plain_eager, own_shape
from .formats import MAX_ROWS, MAX_TOPK_EXPERTS
from .moe import moe_experts
from .routing import Score, check_score, choose_experts


@torch.compiler.assume_constant_result  # so that it warns while Dynamo traces, and breaks no graph
def _warn_of_rounded_bias(dtype: torch.dtype) -> None:
    warnings.warn(
        f"choice_bias: expected torch.float32, got {dtype}. A loader has rounded it, which changes the choice of "
        "experts: load the layer in float32 and then call .to(dtype), which leaves choice_bias alone",
        stacklevel=2,
    )


class MoE(nn.Module):
    """A Mixture-of-Experts layer: `[..., hidden]` to `[..., hidden]`.

    Args:
        hidden: The width of a token.
        inner: The width inside an expert, after the activation.
        n_experts: The number of experts.
        k: The experts that each token takes.
        activation: As in `moe_experts`.
        gated: Whether the activation halves the width. False needs a callable.
        bias: Give the experts the biases `b_up` and `b_down`.
        router_bias: Give the router's linear map a bias.
        score: As in `topk_route`.
        normalize: As in `topk_route`.
        choice_bias: Keep a buffer `choice_bias`, `[n_experts]` of zeros, as the `bias` of `topk_route`.

    >>> layer = MoE(hidden=16, inner=8, n_experts=4, k=2)
    >>> out, logits = layer(torch.randn(3, 5, 16), return_router_logits=True)
    >>> tuple(out.shape), tuple(logits.shape)
    ((3, 5, 16), (3, 5, 4))
    """

    choice_bias: Tensor | None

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden = check_count("hidden", hidden, 1, MAX_ROWS)
        self.inner = check_count("inner", inner, 1, MAX_ROWS)
        self.n_experts = check_count("n_experts", n_experts, 1, MAX_TOPK_EXPERTS)
        self.k = check_count("k", k, 1, n_experts)
        check_score(score)
        if fused_gate(activation) is not None and not gated:
            raise ValueError(f"gated: expected True for the gated activation {activation!r}, got False")
        if k == 1 and normalize and n_experts > 1:
            message = "with k=1 and normalize=True every weight is 1, so the router cannot learn from the output"
            warnings.warn(f"{message}: pass normalize=False", stacklevel=2)
        self.activation, self.score, self.normalize = activation, score, normalize

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        width = 2 * inner if gated else inner
        self.router = nn.Linear(hidden, n_experts, bias=router_bias, **factory)
        self.w_up = nn.Parameter(torch.empty(n_experts, hidden, width, **factory))
        self.w_down = nn.Parameter(torch.empty(n_experts, inner, hidden, **factory))
        self.b_up = nn.Parameter(torch.empty(n_experts, width, **factory)) if bias else None
        self.b_down = nn.Parameter(torch.empty(n_experts, hidden, **factory)) if bias else None
        shift = torch.empty(n_experts, device=device, dtype=torch.float32) if choice_bias else None
        self.register_buffer("choice_bias", shift)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise each expert as `nn.Linear` would. The router has a `reset_parameters` of its own."""
        for fan_in, parameters in ((self.hidden, (self.w_up, self.b_up)), (self.inner, (self.w_down, self.b_down))):
            for parameter in parameters:
                if parameter is not None:
                    nn.init.uniform_(parameter, -(fan_in**-0.5), fan_in**-0.5)
        if self.choice_bias is not None:
            self.choice_bias.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MoE:
        """Keep `choice_bias` in float32 through `.to(dtype)`: its small updates would be lost in 16 bits."""
        before = self.choice_bias
        super()._apply(fn, recurse)
        if before is not None and self.choice_bias is not None and self.choice_bias.dtype != before.dtype:
            self.choice_bias = before.to(self.choice_bias.device)
        return self

    def forward(self, x: Tensor, *, return_router_logits: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Return the output, and if asked the router's logits, `[..., n_experts]`, for a balancing loss."""
        if not isinstance(x, Tensor):
            raise TypeError(f"x: expected a torch.Tensor, got {type(x).__name__}")
        if x.dim() == 0 or x.shape[-1] != self.hidden:
            raise ValueError(f"x: expected shape [..., {self.hidden}], got {list(x.shape)}")
        w_up, choice_bias = self.w_up, self.choice_bias
        # Before the router, whose matmul would fail on a sharded layer with no useful word.
        if is_plain_eager(w_up):
            check_memory("w_up", w_up)
        else:
            check_local("w_up", w_up)
        check_devices("the layer", w_up, x=x)
        if x.dtype != w_up.dtype and (x.is_meta or not torch.is_autocast_enabled(x.device.type)):
            raise TypeError(f"x: expected {w_up.dtype}, the layer's dtype, got {x.dtype}")
        if choice_bias is not None and choice_bias.dtype in (torch.bfloat16, torch.float16):
            _warn_of_rounded_bias(choice_bias.dtype)
        tokens = x.reshape(-1, self.hidden)
        logits = shaped_logits = self.router(tokens)
        if return_router_logits:
            shaped_logits = own_shape(logits, (*x.shape[:-1], self.n_experts))
            logits = shaped_logits.view(-1, self.n_experts)  # so that autograd notices a write to what it saves
        weights, expert_ids = choose_experts(
            logits, self.k, score=self.score, normalize=self.normalize, bias=choice_bias
        )
        out = moe_experts(
            tokens,
            expert_ids,
            weights,
            w_up,
            self.w_down,
            b_up=self.b_up,
            b_down=self.b_down,
            activation=self.activation,
        )
        out = own_shape(out, x.shape)
        return (out, shaped_logits) if return_router_logits else out

    def extra_repr(self) -> str:
        return f"hidden={self.hidden}, inner={self.inner}, n_experts={self.n_experts}, k={self.k}"
