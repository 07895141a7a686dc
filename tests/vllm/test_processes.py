"""Several processes: each kind of parallelism, and the server as a user starts it."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers", minversion="5.17")

from tests.support.servers import answer
from tests.support.torchrun import torchrun
from tests.support.vllm_checkpoints import CASES
from tests.support.vllm_engine import N_NEW, ON_GPU, environment, prompt, settings
from tests.support.vllm_ranks import KINDS

pytestmark = pytest.mark.vllm


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a device for each process")
@pytest.mark.parametrize("kinds", [list(KINDS)[:1], list(KINDS)[1:]], ids=", ".join)
def test_two_processes_serve_the_whole_model(kinds, tmp_path):
    # With `CUDA_VISIBLE_DEVICES` empty, vLLM would expect a GPU to turn up.
    torchrun(2, tmp_path, "-m", "tests.support.vllm_ranks", *kinds, gpu=True)


def options(values):
    for name, value in values.items():
        if value is not False:
            yield f"--{name.replace('_', '-')}"
        if not isinstance(value, bool):
            yield json.dumps(value) if isinstance(value, dict) else str(value)


def test_vllm_serve_answers_over_http(tmp_path):
    pytest.importorskip("peft")
    from tests.support.adapters import with_tokenizer

    model = CASES["int4"][0](path := tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = os.environ | environment(tmp_path) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    del variables["SAFE_RAGGED_VLLM"]
    own = {"host": "127.0.0.1", "port": port, "skip_tokenizer_init": False, "max_logprobs": 1}
    own |= {} if ON_GPU else {"distributed_executor_backend": "mp"}
    command = [sys.executable, "-m", "safe_ragged", "run", Path(sys.executable).with_name("vllm"), "serve"]
    command += [with_tokenizer(path), *options(settings(**own))]
    body = {"prompt": prompt(0), "max_tokens": N_NEW, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, env=variables, stdout=log) as server:
        try:
            reply = answer(server, f"http://127.0.0.1:{port}/v1/completions", body | {"return_token_ids": True})
        finally:
            server.terminate()  # it passes this on to its own processes
    assert re.findall("safe_ragged runs.*", (tmp_path / "log").read_text()) == ["safe_ragged runs 1 of 1 MoE layers"]
    (choice,) = reply["choices"]
    tokens = torch.tensor([prompt(0) + choice["token_ids"]])
    expected = model(tokens).logits[0, -N_NEW - 1 : -1].log_softmax(1).gather(1, tokens[0, -N_NEW:, None]).flatten()
    assert (torch.tensor(choice["logprobs"]["token_logprobs"]) - expected).abs().median() < 0.03
