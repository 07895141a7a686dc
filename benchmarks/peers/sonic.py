"""SonicMoE's expert layer on a Hopper GPU, forward and backward, on the path that its own benchmark takes.

Its matmuls are quack's CuTe DSL kernels. Each has 7 to 22 configurations, which take seconds each to compile and are
kept in `QUACK_CACHE_DIR`. That cache's keys hold no shapes.
"""

import functools
import importlib.util
import os
import sys
from unittest import mock

import torch

from ..layers import randn
from ..timing import fastest

FORWARD = ("up", "down")
TRAINING = ("up, saving", "down", "down, input gradient", "down, weight gradient")
TRAINING += ("up, input gradient", "up, weight gradient")
_SHARDS = 3  # compile jobs for each matmul


class _Tuner:
    """Stands in for an autotuner of quack or Triton, and chooses among the same configurations for each shape.

    Theirs spend 30 ms or more on every configuration, which comes to minutes over the benchmark's shapes.
    """

    def __init__(self, theirs):
        self.theirs, self.chosen = theirs, {}
        self.launch = getattr(theirs.fn, "run", theirs.fn)

    def configs(self, args, kwargs):
        self.theirs.nargs = dict(zip(self.theirs.arg_names, args, strict=False))
        configs = [config.all_kwargs() for config in self.theirs.prune_configs(kwargs)]
        self.theirs.nargs = None
        return configs

    def __call__(self, *args, **kwargs):
        key = tuple((a.shape, a.stride()) if torch.is_tensor(a) else a for a in (*args, *kwargs.values()))
        call = functools.partial(self.launch, *args, **kwargs)
        if key not in self.chosen:
            configs = self.configs(args, kwargs)
            self.chosen[key] = configs[fastest({i: functools.partial(call, **c) for i, c in enumerate(configs)})]
        return call(**self.chosen[key])

    def __getitem__(self, grid):
        return functools.partial(self, grid=grid, warmup=False)


def installed():
    return importlib.util.find_spec("sonicmoe") is not None


@functools.cache
def _load():
    os.environ.setdefault("CUTE_DSL_ARCH", "sm_90a")
    os.environ.setdefault("QUACK_ARCH", "sm_90")  # so that it also compiles from CPU tensors
    from quack import gemm_interface
    from sonicmoe import functional

    # It is written for PyTorch 2.9, whose custom operators take None for a mutated argument. So bypass those wrappers.
    for module in [gemm_interface, *(m for name, m in sys.modules.items() if name.startswith("sonicmoe"))]:
        for name, value in list(vars(module).items()):
            if isinstance(value, torch.library.CustomOpDef):
                setattr(module, name, value._init_fn)
    for name in ("gemm_tuned", "gemm_gated_tuned", "gemm_dgated_tuned"):
        setattr(gemm_interface, name, _Tuner(getattr(gemm_interface, name)))
    summing = functional.reduction_over_k_gather
    summing.token_gather_sum_kernel = _Tuner(summing.token_gather_sum_kernel)
    return functional


def interleaved(w_up):
    """A copy of `[experts, in, gate | linear]` whose gate and linear columns alternate, stored `[experts, out, in]`."""
    return torch.stack(w_up.mT.chunk(2, 1), 2).flatten(1, 2).mT


def _sort(ids, n_experts):
    """The slices' offsets, each row's token, each row's slot, and each slot's row."""
    sizes, *order = (ids.new_empty(n) for n in (n_experts, n_experts + 1, *[ids.numel()] * 3))
    _load().TC_topk_router_metadata_triton(ids, n_experts, sizes, *order)
    return order


def sonic_layer(x, ids, weights, w_up, w_down):
    """Takes int32 ids and float32 weights, as its router gives them, and an `interleaved` matrix up."""
    sonic, (n_tokens, k) = _load(), ids.shape
    offsets, *indices = _sort(ids, len(w_up))
    shared = *indices, None, False, sonic.ActivationType.SWIGLU  # every token has k slots
    w_up, w_down, inference = w_up.permute(2, 1, 0), w_down.permute(2, 1, 0), not x.requires_grad
    hidden, pre = sonic._UpProjection.apply(x, w_up, None, offsets, ids.numel(), k, *shared, inference)
    return sonic._DownProjection.apply(hidden, pre, w_down, None, weights, offsets, n_tokens, k, *shared)


def _small_matmuls():
    """Each matmul as a call on small CPU tensors with the real dtypes and layouts."""
    sonic, new = _load(), functools.partial(torch.zeros, dtype=torch.bfloat16)
    x, pre, hidden, rows = new(64, 512), new(128, 512), new(128, 256), new(128, 512)
    up, down = new(4, 512, 512).permute(1, 2, 0), new(4, 512, 256).permute(1, 2, 0)
    offsets, index, weights = new(5, dtype=torch.int32), new(128, dtype=torch.int32), torch.zeros(128)
    return {
        "up": lambda: sonic._up_projection_forward(x, up, None, hidden, None, offsets, index, "swiglu", True),
        "up, saving": lambda: sonic._up_projection_forward(x, up, pre, hidden, None, offsets, index, "swiglu"),
        "down": lambda: sonic._down_projection_forward(down, hidden, rows, None, offsets),
        "down, input gradient": lambda: sonic._down_projection_backward_act(
            x, pre, down, pre, weights, None, None, hidden, weights, offsets, index, index, "swiglu"
        ),
        "down, weight gradient": lambda: sonic._down_projection_backward_weight(x, hidden, down, offsets, index),
        "up, input gradient": lambda: sonic._up_projection_backward_act(up, rows, pre, None, offsets, True),
        "up, weight gradient": lambda: sonic._up_projection_backward_weight(x, up, pre, offsets, index, True),
    }


def _compile_matmul(name, shard):
    """Compile one share of a matmul's configurations into quack's cache. This needs a driver, but runs no kernel."""

    def compile_only(tuner, *args, **kwargs):
        results = [tuner.launch(*args, **kwargs, **config) for config in tuner.configs(args, kwargs)[shard::_SHARDS]]
        return results[0]

    call = _small_matmuls()[name]
    with mock.patch("quack.cache_utils.COMPILE_ONLY", True), mock.patch.object(_Tuner, "__call__", compile_only):
        call()


def _compile_glue(layer, token_counts, weighted):
    """Its Triton kernels: the sort, and the sum over a token's slots, which has no weights in the backward pass."""
    for n_tokens in sorted(token_counts, reverse=True):
        slot_rows = _sort(layer.random_ids(n_tokens).int(), layer.n_experts)[-1]
    rows, out = randn(len(slot_rows), layer.hidden), randn(n_tokens, layer.hidden)
    weights = randn(len(slot_rows)).float() if weighted else None
    _load()._router_forward(rows, out, weights, slot_rows, None, layer.k, layer.hidden, False)


def warm_up_jobs(matmuls, layers, token_counts):
    """`matmuls` is `FORWARD` or `TRAINING`."""
    if not installed():
        return []
    jobs = [functools.partial(_compile_matmul, name, shard) for name in matmuls for shard in range(_SHARDS)]
    sums = (True, False) if matmuls == TRAINING else (True,)
    return jobs + [functools.partial(_compile_glue, layer, token_counts, w) for layer in layers for w in sums]
