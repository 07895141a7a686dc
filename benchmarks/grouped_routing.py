"""DeepSeek-V3's routing, 256 experts in 8 groups, beside transformers' router compiled with our `route`."""

import functools

import torch

import safe_ragged

from .report import print_row
from .timing import compare_device_us

TOKENS = [1, 16, 64, 1024, 8192]
# transformers' router starts with its matmul. So both sides do that, at a width that costs little.
HIDDEN = 16


def by_expert(weights, ids):
    return weights.new_zeros(len(ids), 256).scatter(1, ids.long(), weights)


def contenders(n_tokens, device="cuda"):
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Config, DeepseekV3TopkRouter

    router = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=HIDDEN)).to(device).requires_grad_(False)
    router.weight.normal_(std=HIDDEN**-0.5)
    bias, x = router.e_score_correction_bias.normal_(std=0.01), torch.randn(n_tokens, HIDDEN, device=device)

    def ours():
        logits = torch.nn.functional.linear(x, router.weight)
        return safe_ragged.topk_route(logits, 8, score="sigmoid", bias=bias, n_groups=8, k_groups=4, scale=2.5)

    @torch.compile(fullgraph=True, dynamic=False)
    def theirs():
        _, weights, ids = router(x)
        return weights, ids, safe_ragged.route(ids, 256)

    # Two scores that differ only by rounding can give a token another expert.
    agrees = torch.isclose(by_expert(*ours()[:2]), by_expert(*theirs()[:2]), rtol=1e-4).all(1)
    assert agrees.float().mean() > 0.999, "wrong result"
    return {"Ours": [ours], "transformers": [theirs]}


def warm_up_jobs():
    return [functools.partial(contenders, n_tokens) for n_tokens in TOKENS]


def run():
    rows = []
    for n_tokens in TOKENS:
        times = compare_device_us(contenders(n_tokens))
        rows.append({"Tokens": f"{n_tokens:,}", **times, "Speed-up": times["transformers"] / times["Ours"]})
        print_row(rows[-1])
    return rows
