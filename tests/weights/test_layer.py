"""A quantised `MoE`."""

import copy
import io

import pytest
import torch

from safe_ragged import MoE, quantize
from tests.support.packed import ROUNDING_SCHEMES, SCHEMES

OPTIONS = SCHEMES | ROUNDING_SCHEMES


def dense_layer(device, **options):
    return MoE(64, 32, 4, 2, bias=True, device=device, **options)


def quantized_layer(device, name, **options):
    return dense_layer(device, **options).quantize(OPTIONS[name][0], **OPTIONS[name][1])


def test_it_trains_around_its_frozen_matrices(target):
    layer, x = quantized_layer(target.device, "mxfp4"), torch.randn(2, 5, 64, device=target.device)
    twin = dense_layer(target.device)
    matrices = {"w_up": layer.w_up.dequantize(), "w_down": layer.w_down.dequantize()}
    twin.load_state_dict(matrices | dict(layer.named_parameters()))
    names = [name for name, _ in layer.named_parameters()]
    assert sorted(names) == ["b_down", "b_up", "router.weight"]

    def results(module, run):
        out = run(x)
        return out, torch.autograd.grad(out.square().sum(), [module.get_parameter(name) for name in names])

    expected = results(twin, twin)
    torch.testing.assert_close(results(layer, layer), expected)
    torch.testing.assert_close(results(layer, torch.compile(layer, fullgraph=True, backend="aot_eager")), expected)


@pytest.mark.parametrize("name", ["fp8", "int4_zero_points", "nvfp4"])
def test_a_cast_leaves_the_packed_tensors_and_a_move_takes_them(device, name):
    layer = quantized_layer("cpu", name)
    before = layer.w_up.dequantize()
    layer.to(device, torch.bfloat16).half()
    assert torch.equal(layer.w_up.dequantize().cpu(), before) and layer.w_up.device.type == device
    assert layer(torch.ones(3, 64, device=device).half()).dtype == layer.b_up.dtype == torch.float16
    assert all(buffer.is_meta for buffer in layer.to("meta").buffers())


@pytest.mark.parametrize("name", OPTIONS)
def test_a_state_dict_brings_its_format(device, name):
    safetensors = pytest.importorskip("safetensors.torch")
    source, x = quantized_layer(device, name), torch.randn(5, 64, device=device)
    state = safetensors.load(safetensors.save(source.state_dict()))
    # The last has scales of the same shape as those of "int4_zero_points", in a narrower dtype.
    others = quantized_layer(device, "fp8"), quantized_layer(device, "int4_zero_points", dtype=torch.bfloat16).float()
    for layer in dense_layer(device), *others:
        layer.load_state_dict(state)
        assert torch.equal(layer(x), source(x))
    layer = dense_layer("meta")
    layer.load_state_dict(state, assign=True)
    assert layer.w_up.values.data_ptr() == state["w_up.values"].data_ptr()
    assert torch.equal(layer.to(device)(x), source(x))


def test_a_state_dict_of_the_same_format_is_copied_in_place():
    source, layer = (torch.nn.Sequential(quantized_layer("cpu", "int4")) for _ in range(2))
    values = layer[0].w_up.values
    layer.load_state_dict(source.state_dict())
    assert layer[0].w_up.values is values and torch.equal(values, source[0].w_up.values)


@pytest.mark.parametrize(("up", "down"), [("fp8_rounded", "int4"), ("nvfp4", "int8")])
def test_pickles_copies_and_exported_programs(device, up, down):
    layer, x = quantized_layer(device, up), torch.randn(5, 64, device=device)
    layer.w_down = quantize(layer.w_down.dequantize(), down)
    pickled, exported = io.BytesIO(), io.BytesIO()
    torch.save(layer, pickled)
    torch.export.save(torch.export.export(layer, (x,)), exported)
    for other in (
        copy.deepcopy(layer),
        torch.load(io.BytesIO(pickled.getvalue()), weights_only=False),
        torch.export.load(io.BytesIO(exported.getvalue())).module(),
    ):
        assert torch.equal(other(x), layer(x))


def test_a_state_dict_with_the_wrong_third_tensor():
    nvfp4, int4 = (quantized_layer("cpu", name).state_dict() for name in ("nvfp4", "int4"))
    with pytest.raises(TypeError, match=r"w_up\.factors: expected a torch\.Tensor"):
        dense_layer("cpu").load_state_dict({key: t for key, t in nvfp4.items() if key != "w_up.factors"}, strict=False)
    with pytest.raises(ValueError, match=r"w_up\.factors: expected None for int4"):
        dense_layer("cpu").load_state_dict(int4 | {"w_up.factors": nvfp4["w_up.factors"]}, strict=False)


def test_errors():
    layer, state = dense_layer("cpu"), quantized_layer("cpu", "int4").state_dict()
    with pytest.raises(ValueError, match=r"w_up: expected shape \[4, 64, 64\], got \[4, 32, 64\]"):
        layer.w_up = quantize(layer.w_down, "fp8")
    with pytest.raises(ValueError, match="multiple of 64"):
        layer.quantize("int4", group_size=64)
    assert isinstance(layer.w_up, torch.nn.Parameter)
    with pytest.raises(ValueError, match="state_dict: expected values, scales and _extra_state under w_up"):
        layer.load_state_dict({key: value for key, value in state.items() if key != "w_up.scales"}, strict=False)
    with pytest.raises(RuntimeError, match=r"Missing key.*w_up\.values"):
        quantized_layer("cpu", "int4").load_state_dict(layer.state_dict())
