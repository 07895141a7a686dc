"""An expert layer made of upstream's kernels, in bfloat16 or MXFP4."""

import functools
import math

import torch

from safe_ragged import ClampedSwiGLU
from tests.support.upstream import load_upstream

from ..contender import Contender, operands_for
from ..formats import repeated
from ..layers import randn

_compile = functools.partial(torch.compile, fullgraph=True, dynamic=False)


@_compile
def _tokens_and_weights(slots, weights):
    return slots // weights.shape[1], weights.flatten()[slots]


@_compile
def _sum_slots(rows, k):
    """Inductor makes a much faster kernel of these additions than of `sum`."""
    return sum(part.float() for part in rows.view(-1, k, rows.shape[1]).unbind(1)).to(rows.dtype)


def upstream_layer(x, ids, weights, w_up, w_down, logits, constraints, precisions=(None, None)):
    """Upstream sorts given int32 ids through its `topk`. Its fused SwiGLU is gpt-oss's, which costs the same.

    The steps between its kernels are compiled, each into one launch. `constraints` apply to the projection up, the
    only one in which upstream can split K. `precisions` hold the scales of quantised matrices.
    """
    upstream, k = load_upstream(), ids.shape[1]
    matmul = upstream.matmul
    order = upstream.topk.topk(logits, k, apply_softmax=False, y_indx=ids).mask_metadata
    metadata = upstream.tensor.make_ragged_tensor_metadata(order.col_sum, ids.numel())
    tokens, gammas = _tokens_and_weights(order.col_sorted_indx, weights)
    specs = matmul.FnSpecs("swiglu", upstream.swiglu.swiglu_fn, ("alpha", "limit"), reduction_n=2)
    swiglu = matmul.FusedActivation(specs, (1.0, None))
    with matmul.scoped_opt_flags_constraints(constraints):
        hidden = matmul.matmul(
            x, w_up, None, metadata, gather_indx=tokens, precision_config=precisions[0], fused_activation=swiglu
        )
    rows = matmul.matmul(
        hidden,
        w_down,
        None,
        metadata,
        scatter_indx=order.col_sorted_indx,
        precision_config=precisions[1],
        gammas=gammas,
    )
    return _sum_slots(rows, k)


def _swizzle(w, num_warps):
    """Our MXFP4 weights in upstream's layout, and the `PrecisionConfig` with their scales."""
    tensor = load_upstream().tensor
    from triton_kernels.tensor_details import layout

    from tests.support.upstream_block import mx_config

    values, scales = tensor.wrap_torch_tensor(w.values.mT, dtype=tensor.FP4), tensor.wrap_torch_tensor(w.scales.mT)
    values = tensor.convert_layout(values, layout.make_default_matmul_mxfp4_w_layout(mx_axis=-2))
    scales = tensor.convert_layout(scales, layout.make_default_matmul_mxfp4_w_scale_layout(-2, num_warps))
    # On Hopper, upstream's kernel reads 64 bytes past them unless the input width is a multiple of 128.
    storage = scales.storage.data.untyped_storage()
    storage.resize_(storage.nbytes() + 64)
    w.scales.new_empty(0).set_(storage)[-64:] = 0  # a stray 255 would be a NaN
    return values, mx_config(scales)


def build(layer, format, num_warps=None):
    """For MXFP4, the layout of the scales depends on `num_warps`, and sets the width of upstream's tiles."""
    if load_upstream() is None:
        raise ModuleNotFoundError("triton_kernels")
    operands = operands_for(layer, format) | {"activation": ClampedSwiGLU(alpha=1.0, limit=math.inf)}
    matrices, precisions = repeated([operands["w_up"], operands["w_down"]], layer.n_experts), (None, None)
    if format == "mxfp4":
        matrices, precisions = zip(*(_swizzle(w, num_warps) for w in matrices), strict=True)
    logits = functools.cache(lambda n_tokens: randn(n_tokens, layer.n_experts))

    def forward(x, ids, weights):
        with torch._dynamo.config.patch(recompile_limit=256):
            return upstream_layer(x, ids, weights, *matrices, logits(len(x)), {"split_k": 1}, precisions)

    return Contender(forward, operands)
