"""One vLLM engine of the serving benchmark, with random weights. Each function runs in that engine's own process."""

import contextlib
import itertools
import json
import tempfile
import time
import zlib
from pathlib import Path
from unittest import mock

import torch

from tests.support import vllm_engine

N_PROMPT, N_STEPS, N_PREFILLS = 64, 16, 3
_SETTLING = 4  # steps before the timed ones

_open = contextlib.ExitStack()
_state = {}
_request_ids = map(str, itertools.count())


def _draw(name, parameter):
    """Matrices of about 0.02, in any format. The embedding outweighs what the layers add, so routing stays even."""
    generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
    options, dtype = {"generator": generator, "device": parameter.device}, parameter.dtype
    if name.endswith("global_scale"):
        return parameter.fill_(14_000)
    if "weight_scale" in name:
        spread = 0.75 + torch.rand(parameter.shape, **options) / 2
        sizes = {torch.float8_e4m3fn: 96, torch.float32: 0.0003, torch.bfloat16: 0.0043}  # NVFP4, FP8, int4
        return parameter.copy_(116 + 4 * spread if dtype == torch.uint8 else sizes[dtype] * spread)
    if not dtype.is_floating_point:
        return parameter.view(torch.uint8).random_(generator=generator)
    if "norm" in name:
        return parameter.fill_(1)
    size = 64 if dtype == torch.float8_e4m3fn else 8 if "embed" in name else 0.02
    return parameter.copy_(torch.randn(parameter.shape, dtype=torch.bfloat16, **options).clamp_(-6, 6).mul_(size))


def _draw_all(loader, model, model_config):
    """vLLM's own dummy weights are so small that every token would choose the same experts."""
    for name, parameter in model.named_parameters():
        if parameter.numel() > 1:  # the others are scales of the KV cache, which vLLM sets
            _draw(name, parameter.data)


@contextlib.contextmanager
def engine(config, batches, n_prefill):
    """With vLLM's default compilation and CUDA graphs, but captured only for these batches."""
    own = {"max_model_len": max(n_prefill + 1, 2 * N_PROMPT), "max_num_seqs": max(batches), "load_format": "dummy"}
    own |= {"max_num_batched_tokens": n_prefill, "max_logprobs": 0, "disable_log_stats": True}
    if vllm_engine.ON_GPU:
        # vLLM would choose fusions by timing them, beside the other engines, so that two could differ by chance.
        fusions = {"combo_kernels": True, "benchmark_combo_kernel": False}
        own |= {"compilation_config": {"cudagraph_capture_sizes": list(batches), "inductor_compile_config": fusions}}
        bytes_of_token = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
        own["kv_cache_memory_bytes"] = bytes_of_token * max(max(batches) * 160, 2 * n_prefill)
    drawing = mock.patch("vllm.model_executor.model_loader.dummy_loader.DummyModelLoader.load_weights", _draw_all)
    with tempfile.TemporaryDirectory() as folder, drawing:
        Path(folder, "config.json").write_text(json.dumps(config))
        with vllm_engine.engine(folder, **own) as llm:
            yield llm


def start(ours, *arguments):
    """Return the name of the experts' kernel."""
    _open.enter_context(vllm_engine.plugins(ours))
    with vllm_engine.deadline():
        _state["llm"] = llm = _open.enter_context(engine(*arguments))
    _state["late"] = _open.enter_context(vllm_engine.our_compilations())
    kernel = vllm_engine.experts_of(llm).quant_method.experts_cls.__name__
    assert (kernel == "SafeRaggedExperts") == ours, kernel
    return kernel


def stop():
    _open.close()


def _add(n_requests, length, max_tokens):
    from vllm import SamplingParams

    llm = _state["llm"]
    sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False)
    generator = torch.Generator().manual_seed(0)
    for tokens in torch.randint(llm.model_config.get_vocab_size(), (n_requests, length), generator=generator).tolist():
        llm.llm_engine.add_request(next(_request_ids), {"prompt_token_ids": tokens}, sampling)


def _drain():
    while _state["llm"].llm_engine.has_unfinished_requests():
        _state["llm"].llm_engine.step()


def _synchronize():
    if vllm_engine.ON_GPU:
        torch.cuda.synchronize()


def wall_ms(call):
    _synchronize()
    before = time.perf_counter()
    call()
    _synchronize()
    return 1000 * (time.perf_counter() - before)


def covered(spans):
    """The length of their union."""
    total, reached = 0, -float("inf")
    for begin, end in sorted(spans):
        total, reached = total + max(end - max(begin, reached), 0), max(reached, end)
    return total


def busy_ms(call):
    """The time in which at least one kernel or copy ran. Kernels overlap, so their sum would be more."""
    device = "CUDA" if vllm_engine.ON_GPU else "CPU"
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device)]) as profile:
        wall_ms(call)
    events = [it for it in profile.events() if it.device_type.name == device and not it.is_user_annotation]
    assert events, "the profiler saw no kernel"
    return covered((it.time_range.start, it.time_range.end) for it in events) / 1000


def decode(batch, clock):
    """Milliseconds of a step in which each of `batch` requests gets one token."""
    llm_engine, counts = _state["llm"].llm_engine, []
    n_prefill_steps = -(-batch * N_PROMPT // (llm_engine.vllm_config.scheduler_config.max_num_batched_tokens - batch))
    _add(batch, N_PROMPT, n_prefill_steps + 2 * _SETTLING + N_STEPS)
    for _ in range(n_prefill_steps + _SETTLING):
        llm_engine.step()
    elapsed = clock(lambda: counts.extend(len(llm_engine.step()) for _ in range(N_STEPS)))
    _drain()
    assert counts == [batch] * N_STEPS, f"not every step decoded the whole batch: {counts}"
    assert not _state["late"], f"compiled after the start: {_state['late']}"
    return elapsed / N_STEPS


def prefill(n_tokens, clock):
    """Milliseconds of a request with so many tokens, up to its first new one."""

    def request():
        _add(1, n_tokens, 1)
        return clock(_drain)

    elapsed = sum(request() for _ in range(N_PREFILLS))
    assert not _state["late"], f"compiled after the start: {_state['late']}"
    return elapsed / N_PREFILLS
