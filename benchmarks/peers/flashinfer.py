"""FlashInfer's CuTe DSL layer for Hopper, in the steps of its `cute_dsl_fused_moe_bf16`, from what `pack` compiled."""

import functools
import os
from pathlib import Path

import flashinfer_moe
import torch

from tests.support.accuracy import assert_agree

from ..contender import Contender, operands_for
from ..formats import repeated
from ..timing import compare_device_us
from .flashinfer_tiles import DOWN, KS, N_SMS, UP, Down, Up

_chosen = {}  # by layer, token count and kind of sum, for all copies of the layer
_second_stream = functools.cache(torch.cuda.Stream)


@functools.cache
def _function(library, name):
    os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"  # it might compile that, and only addresses are passed
    import tvm_ffi

    return tvm_ffi.load_module(Path(flashinfer_moe.__file__).with_name(f"{library}.so"))[name]


def _launch(library, name, *arguments):
    addresses = (argument.data_ptr() if torch.is_tensor(argument) else argument for argument in arguments)
    _function(library, name)(*addresses, torch.cuda.current_stream().cuda_stream)


def _candidates(layer, n_tokens, m, atomic):
    """Those that its autotuner would try."""
    swizzles = n_tokens * layer.k >= 8 * layer.n_experts
    ups = [it for it in UP if it.m == m and (swizzles or it.swizzle == 1)]
    downs = [it for it in DOWN if (it.m, it.atomic) == (m, atomic) and (layer.inner <= 384 or not it.along_m)]
    return ups, [it for it in downs if it.cluster == 1 or (layer.inner >= 192 and -(-layer.hidden // it.n) % 2 == 0)]


def build(layer, format, summing):
    """`summing` over a token's slots is "atomic", or "ordered" as in vLLM."""
    n_experts, k, hidden, inner = layer[1:]
    if k not in KS or n_experts > 128 or torch.cuda.get_device_properties(0).multi_processor_count != N_SMS:
        raise ValueError(f"it was compiled for a k in {KS}, up to 128 experts, and {N_SMS} SMs")
    operands, atomic = operands_for(layer, format), summing == "atomic"
    gate, linear = operands["w_up"].mT.unflatten(1, (2, -1, 32)).unbind(1)
    w_up, w_down = repeated([torch.stack([linear, gate], 2).flatten(1, 3), operands["w_down"].mT], n_experts)

    def run(x, ids, weights, up, down):
        n_tokens, n_slots, main, beside = len(x), ids.numel(), torch.cuda.current_stream(), _second_stream()
        n_tiles = n_slots if n_slots <= n_experts else (n_slots + (up.m - 1) * n_experts) // up.m
        n_rows = n_tiles * up.m
        sizes = n_tiles, n_tiles, n_slots, n_rows, 1, 1, 2 * n_experts
        experts, ends, rows, slots, n_padded, n_live, counts = (ids.new_empty(size) for size in sizes)
        results = experts, ends, rows, slots, n_padded, n_live, counts if n_tokens > 1024 else 0
        _launch("sort", "flashinfer_moe_sort", ids, weights, n_tokens, n_experts, k, 0, n_experts, up.m, True, *results)
        order, gated, out = (experts, ends, slots, n_live), x.new_empty(n_rows, inner), torch.empty_like(x)
        if atomic:
            beside.wait_stream(main)
            with torch.cuda.stream(beside):
                _launch("sort", "flashinfer_moe_output_memset_inplace_bf16", out, n_tokens, hidden)
        _launch("matmuls", up.name(k), x, w_up, gated, *order, n_tokens, n_rows, 2 * inner, hidden, n_experts)
        if atomic:
            main.wait_stream(beside)
        parts = out if atomic else x.new_empty(n_slots, hidden)
        sizes = n_rows, hidden, inner, n_experts, n_tokens, len(parts)
        _launch("matmuls", down.name(k), gated, w_down, parts, *order, weights, *sizes)
        if not atomic:
            name = "flashinfer_moe_unpermute_bf16_float_scale"
            _launch("sort", name, parts, out, rows, weights, n_tokens, hidden, k, True, True)
        return out

    def forward(x, ids, weights):
        default = Up(128, 64, 1), Down(128, 64, 1, False, atomic)
        return run(x, ids, weights, *_chosen.get((layer, len(x), atomic), default))

    def tune(calls):
        """For each height of tiles, the projection up and then the one down. Its autotuner tries all their pairs."""
        (untuned,) = calls[0]()
        key = layer, len(untuned), atomic

        def call_with(pair, call):
            _chosen[key] = pair
            return call()

        def fastest(pairs):
            contenders = {pair: [functools.partial(call_with, pair, call) for call in calls[:8]] for pair in pairs}
            times = compare_device_us(contenders, rounds=3, graph_us=300)
            return min(times, key=times.get)

        best = []
        for ups, downs in (_candidates(layer, len(untuned), m, atomic) for m in (64, 128)):
            up, _ = fastest([(up, downs[0]) for up in ups])
            best.append(fastest([(up, down) for down in downs]))
        assert_agree(*call_with(fastest(best), calls[0]), untuned, within=0.02)

    return Contender(forward, operands, tune=tune)
