"""One of two processes that serve a model together. `torchrun` starts it, with the names of kinds of parallelism."""

import os
import sys
import tempfile
from pathlib import Path

import torch

from tests.support.vllm_checkpoints import CASES, dense
from tests.support.vllm_engine import EXACT, ON_GPU, assert_near, engine, experts_of, generate, plugins

TENSOR, DATA, EXPERT = {"tensor_parallel_size": 2}, {"data_parallel_size": 2}, {"enable_expert_parallel": True}
CASES = CASES | {"shared expert": (lambda path, **shape: dense(path, "nemotron_h", **shape), None, EXACT)}

# The settings, and each checkpoint with its inner width, and with a rank's experts and inner width.
KINDS = {
    "tensor": (
        TENSOR,
        [
            ("dense", 48, 4, 24),
            ("shared expert", 48, 4, 24),
            ("dense, gpt-oss", 64, 4, 32),
            ("mxfp4, gpt-oss", 160, 4, 128),  # three blocks and two, each padded
            ("mxfp4", 64, 4, 64),
            ("fp8 by block", 384, 4, 192),  # a shard splits a block
            ("fp8 by channel", 64, 4, 32),
            ("fp8 by tensor", 64, 4, 32),
            ("nvfp4", 32, 4, 16),
            ("int4 with zero points", 128, 4, 64),
            ("int8 by channel", 64, 4, 32),
            ("gptq", 256, 4, 128),
            ("awq", 128, 4, 64),  # a shard splits a group
        ],
    ),
    "expert": (TENSOR | EXPERT, [("shared expert", 64, 2, 64), ("mxfp4, gpt-oss", 128, 2, 128), ("nvfp4", 64, 2, 64)]),
    "data": (DATA, [("int4", 64, 4, 32)]),
    "data and expert": (DATA | EXPERT, [("shared expert", 64, 2, 64), ("fp8 by block", 128, 2, 128)]),
}


def check(store, settings, name, inner, *local):
    (write, _, tolerance), rank = CASES[name], int(os.environ["RANK"])
    with tempfile.TemporaryDirectory() as path:
        torch.manual_seed(0)  # each rank writes the same checkpoint
        model = write(Path(path), inner=inner)
        # Each engine ends its group, and a new one would find the old addresses in the store of `torchrun`.
        torch.distributed.init_process_group("nccl" if ON_GPU else "gloo", store.as_uri(), world_size=2, rank=rank)
        with engine(path, distributed_executor_backend="external_launcher", seed=0, **settings) as llm:
            layer = experts_of(llm)
            assert layer.quant_method.experts_cls.__name__ == "SafeRaggedExperts", name
            assert (layer.local_num_experts, layer.intermediate_size_per_partition) == local, name
            # Ranks of data parallelism have prompts of their own, and not as many.
            seeds = (2, 3, 4) if rank and "data_parallel_size" in settings else (0, 1)
            assert_near(generate(llm, *seeds), model, tolerance)
        print("passed:", settings, name, flush=True)


if __name__ == "__main__":
    with plugins():
        for kind in sys.argv[1:]:
            settings, cases = KINDS[kind]
            for index, case in enumerate(cases):
                check(Path(f"store {kind} {index}".replace(" ", "_")).absolute(), settings, *case)
