"""A real vLLM on small checkpoints, and its log-probabilities beside those of transformers."""

import contextlib
import faulthandler
import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import _safe_ragged_vllm

ON_GPU = torch.cuda.is_available()
N_PROMPT, N_NEW = 24, 6
# Tolerances for a model in bfloat16, and for one whose experts also round their rows to e4m3.
EXACT, FP8_ROWS = 0.03, 0.08


def environment(folder):
    """The variables for vLLM with our back end. Without a GPU, they name a plugin that this puts into `folder`."""
    variables = {
        "SAFE_RAGGED_VLLM": "1",
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    variables |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if ON_GPU:
        return variables
    (plugin := folder / "stand_ins-0.dist-info").mkdir(exist_ok=True)
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-ins\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(
        "[vllm.general_plugins]\nstand_ins = tests.support.vllm_stand_ins:register"
    )
    paths = [str(folder), str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return variables | {"PYTHONPATH": os.pathsep.join(paths)}


@contextlib.contextmanager
def plugins(ours=True):
    """Load them into this process, which they change for good. On a GPU, the package need not be installed."""
    with tempfile.TemporaryDirectory() as folder:
        variables = environment(Path(folder)) | {"SAFE_RAGGED_VLLM": str(int(ours))}
        with mock.patch.dict(os.environ, variables), mock.patch.object(sys, "path", [folder, *sys.path]):
            from vllm.plugins import load_general_plugins
            from vllm.v1.sample.ops import topk_topp_triton

            load_general_plugins()
            if ON_GPU:
                _safe_ragged_vllm.register()
            # All sampling here is greedy, and the kernels for the other kinds take 40 s to compile.
            topk_topp_triton._supported_device = lambda: False
            vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)  # for vLLM's shutdown, on PyTorch 2.11
            yield


def settings(**own):
    """For `LLM`. On a GPU, decoding is captured in CUDA graphs."""
    common = {"skip_tokenizer_init": True, "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    common |= {"kv_cache_memory_bytes": 64 << 20, "gpu_memory_utilization": 0.01, "enable_prefix_caching": False}
    common |= {"dtype": "bfloat16", "max_logprobs": -1}
    if ON_GPU:
        graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 4]}
        return common | {"compilation_config": graphs} | own
    return common | {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}} | own


@contextlib.contextmanager
def our_log():
    """The lines that this process logs meanwhile."""
    from vllm import logger as vllm_logger

    vllm_logger._print_info_once.cache_clear()
    lines, logger = [], logging.getLogger("vllm.safe_ragged")

    def note(record):
        lines.append(record.getMessage())
        return True

    logger.addFilter(note)  # vLLM drops the handlers when it sets up its logging
    try:
        yield lines
    finally:
        logger.removeFilter(note)


@contextlib.contextmanager
def engine(path, **own):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    # vLLM's many full collections would take longer than all else.
    with mock.patch("gc.collect"), contextlib.ExitStack() as ending:
        ending.callback(cleanup_dist_env_and_memory)  # if the start fails
        llm = LLM(str(path), **settings(**own))
        ending.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


@contextlib.contextmanager
def deadline(seconds=600):
    """End this process if it hangs meanwhile, so that the engines beside it still give their results."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def our_compilations():
    """The names of our kernels that Triton compiles meanwhile."""
    from triton import JITFunction

    names, do_compile = [], JITFunction._do_compile

    def note(kernel, *arguments):
        if kernel.fn.__module__.startswith("safe_ragged"):
            names.append(kernel.fn.__name__)
        return do_compile(kernel, *arguments)

    with mock.patch.object(JITFunction, "_do_compile", note):
        yield names


def experts_of(llm):
    """The first MoE layer of an engine in this process."""
    (model,) = llm.apply_model(lambda model: model)
    return next(module for name, module in model.named_modules() if name.endswith("routed_experts"))


class Scored(NamedTuple):
    tokens: list[int]
    logprobs: torch.Tensor
    """`[tokens - 1, vocabulary]`, of each next token."""


def prompt(seed):
    return torch.randint(3, 50, (N_PROMPT,), generator=torch.Generator().manual_seed(seed)).tolist()


def generate(llm, *seeds):
    """One batch, with a prompt for each seed."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=N_NEW, ignore_eos=True, detokenize=False, logprobs=-1, prompt_logprobs=-1
    )
    results = []
    for output in llm.generate([{"prompt_token_ids": prompt(seed)} for seed in seeds], sampling, use_tqdm=False):
        steps = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
        rows = [[step[token].logprob for token in range(len(step))] for step in steps]
        results.append(Scored([*output.prompt_token_ids, *output.outputs[0].token_ids], torch.tensor(rows)))
    return results


def errors(scored, dense):
    """Each token's error on the scale of its logits, beside a float32 model of transformers."""
    with torch.no_grad():
        expected = dense(torch.tensor([scored.tokens]), use_cache=False).logits[0, :-1]
    got, expected = (rows - rows.mean(1, keepdim=True) for rows in (scored.logprobs, expected))
    return (got - expected).norm(dim=1) / expected.norm(dim=1)


def assert_near(results, dense, tolerance):
    """In the prompts, and in decoding. Rounding gives a token other experts now and then, so some may be far off."""
    every = torch.stack([errors(scored, dense) for scored in results])
    assert every.isfinite().all()
    assert every[:, :N_PROMPT].quantile(0.8) < tolerance and every[:, N_PROMPT:].quantile(0.6) < tolerance, every
