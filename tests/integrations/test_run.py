"""`safe-ragged run`, with real programs."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft", minversion="0.22")

from safetensors.torch import load_file  # noqa: E402

from safe_ragged import cli  # noqa: E402
from safe_ragged.transformers import register  # noqa: E402
from tests.support import checkpoints  # noqa: E402
from tests.support.adapters import MATRICES, with_tokenizer  # noqa: E402
from tests.support.manual import ROOT  # noqa: E402
from tests.support.models import small_model  # noqa: E402
from tests.support.servers import answer  # noqa: E402

RUN = [sys.executable, "-m", "safe_ragged", "run"]
PROGRAMS = Path(sys.executable).parent


@pytest.fixture
def offline(tmp_path):
    """An environment in which no program reaches for the network, or for the user's caches."""
    switches = dict.fromkeys(["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK"], "1")
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | switches | {"HF_HOME": str(tmp_path / "home"), "PYTHONPATH": paths}


@pytest.fixture
def prepared(offline, monkeypatch):
    """A function that runs Python as `run` would. It spares the seconds in which the launcher imports PyTorch."""

    def python(*arguments, **variables):
        with monkeypatch.context() as patched:
            patched.setattr(os, "environ", offline | variables)
            environment = cli.run._environment()
        result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    return python


def test_the_program_gets_its_arguments_environment_and_signals_and_gives_the_status(offline):
    words = ["--help", "--", "a b", "$(echo c); 'd'", ""]
    script = """printf '%s\\n' "$@" "${TORCHINDUCTOR_CACHE_DIR-unset}"; sh -c 'kill -PIPE $$'; echo $?
    trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done"""
    del offline["TORCHINDUCTOR_CACHE_DIR"]
    with subprocess.Popen(
        [*RUN, "--", "sh", "-c", script, "sh", *words], env=offline, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            lines = [process.stdout.readline().rstrip("\n") for _ in range(len(words) + 3)]
            process.terminate()
            assert process.wait(30) == 7
        finally:
            process.kill()
    assert lines == [*words, "unset", str(128 + signal.SIGPIPE), "ready"]


def test_what_cannot_be_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "text").touch()
    assert [cli.main(["run", str(tmp_path / name)]) for name in ("absent", "text")] == [127, 126]
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run"])
    printed = capsys.readouterr().err
    assert "absent: No such file" in printed and "COMMAND: expected a program" in printed


def test_a_python_without_transformers_pays_little_and_keeps_its_sitecustomize(prepared, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.calls = getattr(builtins, 'calls', 0) + 1")
    code = "import sys, sitecustomize; print(calls, sitecustomize.__file__, sys.path[1], 'torch' in sys.modules)"
    result = prepared("-c", code, PYTHONPATH=str(tmp_path))
    assert result.stdout.split() == ["1", str(tmp_path / "sitecustomize.py"), str(tmp_path), "False"]
    assert result.stderr == prepared("-c", "pass", PYTHONPATH="").stderr == ""

    def microseconds():
        lines = prepared("-X", "importtime", "-c", "pass").stderr.splitlines()
        return max(int(line.split("|")[1]) for line in lines if line.endswith(" sitecustomize"))

    assert min(microseconds() for _ in range(10)) < 20_000


def test_only_models_with_experts_and_no_choice_of_their_own_get_ours(prepared, tmp_path):
    config = transformers.LlamaConfig(vocab_size=9, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "dense")
    small_model("qwen3_moe").save_pretrained(tmp_path / "experts")
    program = [
        ROOT / "tests/support/unedited.py",
        tmp_path / "dense",
        tmp_path / "experts",
        checkpoints.fp8(tmp_path / "fp8"),
    ]
    as_a_subprocess = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], check=True)"
    # Whether it has our experts, whether they are packed, and whether safe_ragged has been imported by then.
    assert json.loads(prepared("-c", as_a_subprocess, *program).stdout) == {
        "no experts": [False, False, False],
        "no experts in this size": [False, False, False],
        "another": [False, False, False],
        "packed": [True, True, True],
        "packed, by its class": [True, True, True],
        "dequantised": [True, False, True],
        "dense": [True, False, True],
        "from its config": [True, False, True],
        "a subclass": [True, False, True],
        "another, later": [False, False, True],
    }


# A `sitecustomize` for a program under test. It prints what the experts are, whenever they run.
_WATCH = """
import torch

def note(module, inputs):
    if hasattr(module, "is_concatenated"):
        size = sum(p.nbytes for p in module.parameters()) / module.num_experts / (3 * 64 * 64)
        print(f"\\nexperts: {module.config._experts_implementation}, {'packed' if size < 2 else 'dense'}", flush=True)

torch.nn.modules.module.register_module_forward_pre_hook(note)
"""


@pytest.fixture
def watched(offline, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_WATCH)
    return offline | {"PYTHONPATH": offline["PYTHONPATH"] + os.pathsep + str(tmp_path)}


def experts_in(printed):
    return {line.removeprefix("experts: ") for line in printed.splitlines() if line.startswith("experts: ")}


def test_trl_sft_trains_the_adapters_of_packed_experts(watched, tmp_path):
    pytest.importorskip("trl")
    path = with_tokenizer(checkpoints.fp8(tmp_path / "base"))
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text('{"text": "w3 w4 w5 w6 w7 w8"}\n' * 8)
    command = [PROGRAMS / "trl", "sft", "--model_name_or_path", path, "--dataset_name", tmp_path / "data"]
    command += [
        "--use_peft",
        "--lora_target_parameters",
        *MATRICES,
        "--lora_target_modules",
        "q_proj",
        "--lora_dropout",
        "0",
    ]
    command += [
        "--output_dir",
        tmp_path / "adapter",
        "--max_steps",
        "4",
        "--learning_rate",
        "1e-2",
        "--report_to",
        "none",
    ]
    command += ["--use_cpu", "--bf16", "false", "--num_processes", "1"]
    result = subprocess.run([*RUN, *command], env=watched, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert experts_in(result.stdout) == {"safe_ragged, packed"}
    factors = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert sum(".experts." in key and "lora_B" in key and bool(b.any()) for key, b in factors.items()) == 2

    register()
    model, ids = peft.PeftModel.from_pretrained(checkpoints.load(path), tmp_path / "adapter"), torch.arange(3, 9)[None]
    tuned = model(ids, labels=ids).loss
    with model.disable_adapter():
        assert tuned < model(ids, labels=ids).loss - 0.1


def test_transformers_serve_answers_from_packed_experts(watched, tmp_path):
    pytest.importorskip("uvicorn")
    path = with_tokenizer(checkpoints.int4(tmp_path)[0])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [PROGRAMS / "transformers", "serve", path, "--host", "127.0.0.1", "--port", str(port)]
    body = {
        "model": str(path),
        "messages": [{"role": "user", "content": "w5 w6 w7"}],
        "max_tokens": 6,
        "temperature": 0,
    }
    command += ["--device", "cpu", "--dtype", "float32"]
    with (tmp_path / "log").open("w") as log, subprocess.Popen([*RUN, *command], env=watched, stdout=log) as server:
        try:
            reply = answer(server, f"http://127.0.0.1:{port}/v1/chat/completions", body)
        finally:
            server.kill()
    assert experts_in((tmp_path / "log").read_text()) == {"safe_ragged, packed"}
    register()
    tokens = checkpoints.load(path).generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6, do_sample=False)[0, 3:]
    # Without Qwen's markers in the chat template, the server repeats the prompt first.
    assert reply["choices"][0]["message"]["content"].endswith(" ".join(f"w{token}" for token in tokens.tolist()))
