"""Other models and modes, in a real engine."""

import pytest

pytest.importorskip("transformers", minversion="5.17")
pytest.importorskip("triton")

from tests.support import published as p
from tests.support.ahead_of_time import compile_only
from tests.support.vllm_checkpoints import CASES, dense, packed
from tests.support.vllm_engine import EXACT, ON_GPU, assert_near, engine, experts_of, generate, our_log

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("plugins")]


def test_a_shared_expert_beside_experts_without_a_gate(tmp_path):
    model = dense(tmp_path, "nemotron_h")
    with our_log() as log, engine(tmp_path) as llm:
        assert_near(generate(llm, 0, 1), model, EXACT)
    assert log == ["safe_ragged runs 1 of 1 MoE layers"]


def test_a_model_that_vllm_takes_from_transformers(tmp_path):
    model = dense(tmp_path)
    with our_log() as log, engine(tmp_path, model_impl="transformers") as llm:
        assert_near(generate(llm, 0, 1), model, EXACT)
    assert log == ["safe_ragged runs 1 of 1 MoE layers"]


def test_one_layer_is_ours_and_the_next_is_left_to_vllm(tmp_path, monkeypatch):
    from safe_ragged.vllm import storage

    monkeypatch.delitem(storage._STORAGES, "UnquantizedFusedMoEMethod")
    formats = {r"layers\.0\.mlp\.experts\.\d+\.\w+$": p.packed_int(4, 32)}
    model = packed(tmp_path, formats, layout="pack-quantized", num_hidden_layers=2)
    with our_log() as log, engine(tmp_path) as llm:
        assert_near(generate(llm, 0, 1), model, 3 * EXACT)  # the second layer magnifies the first one's rounding
    reason = "the scheme of UnquantizedFusedMoEMethod is not known"
    assert log == [f"safe_ragged runs 1 of 2 MoE layers; vLLM runs 1, since {reason}"]


@pytest.mark.parametrize("name", ["dense", "fp8 by block", "mxfp4, gpt-oss", "awq"])
def test_no_step_needs_a_kernel_that_the_start_did_not_compile(name, tmp_path, monkeypatch):
    """With the kernels that Hopper gets, which are only asked for here, and neither compiled nor run."""
    from triton import JITFunction
    from vllm import SamplingParams

    variants = {}
    monkeypatch.setattr(JITFunction, "_do_compile", lambda *key: variants.setdefault(key[:2], object()))
    CASES[name][0](tmp_path)
    with compile_only("sm_90"), engine(tmp_path, max_model_len=400, max_num_batched_tokens=400) as llm:
        warmed = set(variants)
        for length in (2, 3, 9, 16, 33, 70, 130, 398):
            sampling = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, detokenize=False)
            llm.generate({"prompt_token_ids": [3] * length}, sampling, use_tqdm=False)
    assert set(variants) == warmed and any(".sm90." in kernel.fn.__module__ for kernel, _ in warmed)


def test_a_gpt_oss_that_vllm_loads_only_half_of_is_an_error(tmp_path):
    packed(tmp_path, p.packed_int(4, 32), "gpt_oss", layout="pack-quantized", renamed=True)
    with pytest.raises(ValueError, match="expected gate_up_proj"), engine(tmp_path):
        pass


def test_a_compiled_model(tmp_path):
    write, _, tolerance = CASES["nvfp4"]
    model = write(tmp_path)
    compilation = {"mode": 3 if ON_GPU else 2, "backend": "inductor", "custom_ops": ["none"]}
    with engine(tmp_path, enforce_eager=False, compilation_config=compilation) as llm:
        assert_near(generate(llm, 0, 1) + generate(llm, 2), model, tolerance)
        (modules,) = llm.apply_model(lambda model: list(model.modules()))
        assert any(getattr(module, "compiled", False) or getattr(module, "aot_compiled_fn", None) for module in modules)


def test_compiled_code_has_a_key_and_a_folder_of_its_own(tmp_path, monkeypatch):
    from vllm import envs
    from vllm.compilation.caching import compute_env_and_config_hashes

    dense(tmp_path)
    keys = []
    for load_format in ("auto", "dummy"):
        monkeypatch.setattr("safe_ragged.vllm.refusals._LOADERS", ["auto"])
        compilation = {"custom_ops": ["none"], "cache_dir": str(tmp_path / "named")}
        with engine(tmp_path, load_format=load_format, enforce_eager=True, compilation_config=compilation) as llm:
            config = llm.llm_engine.vllm_config
            is_ours = experts_of(llm).quant_method.experts_cls.__name__ == "SafeRaggedExperts"
            assert is_ours == (load_format == "auto")
            assert config.compilation_config.cache_dir == str(tmp_path / "named" / ("safe_ragged" * is_ours))
            keys.append(compute_env_and_config_hashes(config)[0])
    monkeypatch.delitem(envs.environment_variables, "SAFE_RAGGED_VLLM")  # as with the switch off
    assert len({*keys, compute_env_and_config_hashes(config)[0]}) == 3
