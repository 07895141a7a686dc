"""The expert layers that are timed, their inputs, and the roofline."""

import functools
import math
from typing import NamedTuple

import torch

from .timing import device_us

DEVICE = "cuda"
_ROTATED_BYTES = 300e6  # five times the L2 of an H200


class Layer(NamedTuple):
    name: str
    n_experts: int
    k: int
    hidden: int
    inner: int

    def shard(self, n_ranks):
        """One rank's part under tensor parallelism."""
        return self._replace(name=f"{self.name}/{n_ranks}", inner=self.inner // n_ranks)

    def padded(self, unit=128):
        """With an inner width that is a multiple of `unit`, and a hidden one of 128, as vLLM pads them."""
        return self._replace(hidden=self.hidden + -self.hidden % 128, inner=self.inner + -self.inner % unit)

    def random_ids(self, n_tokens, skew=0.0):
        """`skew` is the standard deviation of the logarithm of an expert's popularity."""
        waits = torch.empty(n_tokens, self.n_experts, device=DEVICE).exponential_()
        return (waits * (skew * torch.randn_like(waits[0])).exp()).argsort(1)[:, : self.k].contiguous()

    def weight_bytes(self, ids, bits=16):
        """Of the experts that `ids` hit, with `bits` for each weight."""
        return len(ids.unique()) * 3 * self.hidden * self.inner * bits / 8

    def rotating_ids(self, n_tokens, bits):
        """Sets of ids that keep one set of weights out of L2: one routing, moved on each time to the next experts."""
        ids = self.random_ids(n_tokens)
        hit, ranks = ids.unique(return_inverse=True)
        experts = torch.randperm(self.n_experts, device=ids.device)
        turns = range(n_copies(self.weight_bytes(ids, bits)))
        return [experts[(ranks + turn * len(hit)) % self.n_experts] for turn in turns]

    def roofline_us(self, ids):
        """The larger of the time for the arithmetic and the time to read the weights, for one forward pass."""
        flops_per_us, bytes_per_us = ceilings()
        return max(ids.numel() * 6 * self.hidden * self.inner / flops_per_us, self.weight_bytes(ids) / bytes_per_us)


LAYERS = [
    Layer("Qwen3-30B", 128, 8, 2048, 768),
    Layer("gpt-oss-20b", 32, 4, 2880, 2880),
    Layer("Granite-1B", 32, 8, 1024, 512),
]
MIXTRAL = Layer("Mixtral", 8, 2, 4096, 14336)
OLMOE = Layer("OLMoE", 64, 8, 2048, 1024)
DEEPSEEK_V2_LITE = Layer("DeepSeek-V2-Lite", 64, 6, 2048, 1408)
DEEPSEEK_V4 = Layer("DeepSeek-V4", 256, 6, 4096, 2048)


def randn(*shape, scale=1.0):
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(std=scale)


def random_weights(n_experts, n_in, n_out, k_major=True):
    """`[experts, in, out]`. A checkpoint of transformers is `k_major`: it stores `[experts, out, in]`."""
    if k_major:
        return randn(n_experts, n_out, n_in, scale=n_in**-0.5).mT
    return randn(n_experts, n_in, n_out, scale=n_in**-0.5)


def n_copies(bytes_read):
    """How many sets of weights must take turns for none to be in L2 when its turn comes."""
    return math.ceil(_ROTATED_BYTES / bytes_read)


@functools.cache
def ceilings():
    """FLOP and bytes per microsecond, from a large bfloat16 product and a large elementwise kernel."""
    a, b, source = randn(8192, 8192), randn(8192, 8192), randn(2**29)
    target = torch.empty_like(source)
    moving = device_us(lambda: torch.neg(source, out=target))  # a graph runs `copy_` on the slower copy engine
    return 2 * 8192**3 / device_us(lambda: a @ b), 2 * source.nbytes / moving
