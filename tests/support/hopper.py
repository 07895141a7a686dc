"""Quantised layers that reach each kind of tile in Hopper's packed kernels."""

import torch

from safe_ragged import LoRA, quantize
from tests.support.layers import ACTIVATIONS, layer_inputs

# The format and its options; the dtype, the widths and the activation. No width is a multiple of a tile.
KINDS = {
    "mxfp4": ("mxfp4", {}, torch.bfloat16, 448, 320, "clamped"),
    "int4": ("int4", {"group_size": 128}, torch.bfloat16, 640, 384, "swiglu"),
    "zero_points": ("int4", {"group_size": 32, "zero_points": True}, torch.float16, 352, 96, "geglu"),
    "fp8": ("fp8", {"quantize_input": True}, torch.bfloat16, 1152, 384, "clamped_halves"),
    "e8m0": ("fp8", {"quantize_input": "e8m0"}, torch.float16, 1024, 256, "geglu_tanh"),
    "nvfp4": ("nvfp4", {}, torch.float16, 448, 96, "clamped_halves"),
    "by_channel": ("fp8", {"block": (1, 640), "quantize_input": "token"}, torch.bfloat16, 640, 192, "clamped"),
    "mxfp4_rounded": ("mxfp4", {"quantize_input": "e8m0"}, torch.bfloat16, 448, 320, "clamped_halves"),
}
# With 8 experts and k = 2, these take every kind of tile.
TOKEN_COUNTS = (1, 20, 80, 160, 700)


def layer(kind, n_tokens, where):
    """The arguments of `moe_experts`, with dropped and repeated slots, and an expert that is idle."""
    name, options, dtype, hidden, inner, activation = KINDS[kind]
    x, weights, w_up, w_down, b_up, b_down = layer_inputs(where, dtype, n_tokens, 2, 8, hidden, inner)
    ids = torch.randint(-1, 7, (n_tokens, 2), device=where)
    ids[0, 0] = 6
    matrices = {"w_up": quantize(w_up, name, **options), "w_down": quantize(w_down, name, **options)}
    others = {"x": x, "expert_ids": ids, "weights": weights, "b_up": b_up, "b_down": b_down}
    return matrices | others | {"activation": ACTIVATIONS[activation][0]}


def long_slices(where):
    """A layer that trains with LoRA. Its slices end in every quarter of a tile of 256 rows, and on its edges."""
    sizes = torch.tensor([1, 0, 256, 300, 384, 385, 1000, 1770], device=where)
    arguments = layer("mxfp4", 4096, where)
    (n, n_in, n_out), x = arguments["w_up"].shape, arguments["x"].requires_grad_()
    factors = (x.new_empty(n, *its).normal_(0, 0.1) for its in ((n_in, 16), (16, n_out)))
    ids = torch.repeat_interleave(sizes)[:, None]
    return arguments | {"expert_ids": ids, "weights": arguments["weights"][:, :1], "lora_up": LoRA(*factors)}
