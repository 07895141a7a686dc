"""Whole quantised models: a trained one's perplexity, and a large one's memory. `-s` shows the figures."""

import functools
from pydoc_data.topics import topics

import pytest
import torch

from safe_ragged import moe_experts, quantize

transformers = pytest.importorskip("transformers", minversion="5.17")

from safe_ragged.transformers import register  # noqa: E402
from tests.support.checkpoints import random_gpt_oss  # noqa: E402

register()

# Each format with its options, and the most that it may multiply the perplexity by.
FORMATS = [
    ("fp8", {}, 1.02),
    ("fp8", {"quantize_input": True}, 1.03),
    ("int8", {}, 1.01),
    ("nvfp4", {}, 1.15),
    ("int4", {}, 1.15),
    ("mxfp4", {}, 1.2),
]


@pytest.mark.slow
@torch.no_grad()
def test_the_perplexity_of_granite_in_each_format(device):
    """On the first 2,048 tokens of the page on special methods in Python's language reference."""
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)(topics["specialnames"], return_tensors="pt").input_ids
    ids = ids[0, :2048].view(4, 512).to(device)
    options = {"dtype": torch.float32, "experts_implementation": "safe_ragged"}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options).to(device)

    def perplexity():
        return model(ids, labels=ids, use_cache=False).loss.exp().item()

    print(f"\noriginal: perplexity {(original := perplexity()):.3f}")
    ratios = []
    for format, options, most in FORMATS:
        for layer in model.model.layers:
            experts = layer.block_sparse_moe.experts
            w_up, w_down = (quantize(w.mT, format, **options) for w in (experts.gate_up_proj, experts.down_proj))
            experts.forward = functools.partial(moe_experts, w_up=w_up, w_down=w_down)
        print(f"{w_up.scheme}: perplexity {(got := perplexity()):.3f}")
        ratios.append((got / original, most))
    assert all(ratio != 1 and ratio < most for ratio, most in ratios)


@pytest.mark.gpu
@pytest.mark.slow
@torch.no_grad()
def test_the_memory_of_gpt_oss_20b():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model, n_bytes = random_gpt_oss("cuda", num_hidden_layers=24, num_local_experts=32)
    held = torch.cuda.memory_allocated() - before
    print(f"\ncheckpoint {n_bytes / 2**30:.2f} GiB, model {held / 2**30:.2f} GiB")
    print(f"peak while loading: {(torch.cuda.max_memory_allocated() - before) / 2**30:.2f} GiB")
    torch.cuda.reset_peak_memory_stats()
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    logits = model.generate(torch.randint(1000, (1, 1024), device="cuda"), **options).logits
    peak = torch.cuda.max_memory_allocated() - before
    print(f"peak while generating 8 tokens after 1,024: {peak / 2**30:.2f} GiB")
    assert torch.stack(logits).isfinite().all() and held < 1.01 * n_bytes and peak < n_bytes + 2**31
