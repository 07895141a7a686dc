"""Write the layers, objects and programs here, as a user of release 9d6fde9 would have. They are never made again.

PYTHONPATH=<a checkout of 9d6fde9> python tests/data/release_9d6fde9/make.py
"""

import importlib
import pickle
from pathlib import Path

import torch
from torch import nn

import safe_ragged as sr

FOLDER = Path(__file__).parent
MODULES = [f"safe_ragged{name}" for name in ("", ".compat", ".distributed", ".peft", ".transformers")]
HIDDEN, EXPERTS = 32, 4

_BIASES = {"bias": True, "router_bias": True}
_GROUPS = {"score": "sigmoid", "choice_bias": True, "n_groups": 2, "k_groups": 1, "scale": 2.5}
# The inner width of each layer, and its options.
LAYERS = {
    "mxfp4": (32, _BIASES | {"activation": sr.ClampedSwiGLU(1.5, 0.5)}),
    "mxfp4_rounded": (32, {"bias": True, "activation": "relu2", "gated": False}),
    "fp8": (8, {}),
    "fp8_blocks": (12, _GROUPS | {"shared_inner": 4, "router_dtype": torch.float32}),
    "fp8_channels": (8, {"activation": "geglu"}),
    "mxfp8": (8, {"activation": "geglu_tanh"}),
    "fp8_rounded": (8, {"bias": True}),
    "fp8_rounded_e8m0": (8, {"bias": True, "shared_inner": 4}),
    "int4": (32, {"activation": nn.GELU(), "gated": False}),
    "int4_zero_points": (16, _BIASES | {"shared_inner": 4, "batch_invariant": True}),
    "int4_and_dense": (4, {}),
    "dense": (4, _GROUPS | _BIASES | {"group_score": "max", "shared_inner": 4, "router_dtype": torch.float32}),
}
EXPORTED_LAYERS = ["mxfp4", "fp8_blocks", "fp8_rounded_e8m0", "int4", "int4_zero_points"]


def dense_layer(name, **factory):
    inner, options = LAYERS[name]
    return sr.MoE(HIDDEN, inner, EXPERTS, 2, **options, **factory)


def _mxfp8(w):
    values = (w.detach().mT * 256).to(torch.float8_e4m3fn)
    scales = torch.randint(118, 121, (*values.shape[:2], 1), dtype=torch.uint8)
    return sr.QuantizedWeights.from_fp8(values, scales.view(torch.float8_e8m0fnu), block=(1, 32))


def packed_layers():
    layers = {name: dense_layer(name) for name in LAYERS}
    layers["mxfp4"].quantize("mxfp4")
    layers["mxfp4_rounded"].quantize("mxfp4", quantize_input=True)
    layers["fp8"].quantize("fp8")
    layers["fp8_blocks"].quantize("fp8", block=(8, 8))  # the inner width ends inside a block
    for name in ("w_up", "w_down"):
        w = getattr(layers["fp8_channels"], name)
        setattr(layers["fp8_channels"], name, sr.quantize(w, "fp8", block=(1, w.shape[1])))
        setattr(layers["mxfp8"], name, _mxfp8(getattr(layers["mxfp8"], name)))
    layers["fp8_rounded"].quantize("fp8", block=(8, 16), quantize_input=True)
    layers["fp8_rounded_e8m0"].quantize("fp8", block=(8, 16), quantize_input="e8m0")
    layers["int4"].quantize("int4")
    layers["int4_zero_points"].quantize("int4", group_size=8, zero_points=True)
    layers["int4_and_dense"].w_up = sr.quantize(layers["int4_and_dense"].w_up.bfloat16(), "int4", group_size=16)
    for name in ("fp8_blocks", "dense"):
        layers[name].choice_bias.normal_(0, 0.2)
    return layers


def _parameter(*shape):
    return nn.Parameter(torch.randn(shape) / 4)


class Adapted(nn.Module):
    """LoRA beside packed and dense matrices, fused and not."""

    def __init__(self):
        super().__init__()
        self.packed = sr.MoE(HIDDEN, 8, EXPERTS, 2, bias=True).quantize("int4", group_size=8, zero_points=True)
        self.up_a, self.up_b = _parameter(EXPERTS, HIDDEN, 2), _parameter(EXPERTS, 2, 16)
        self.down_a, self.down_b = _parameter(EXPERTS, 8, 3), _parameter(EXPERTS, 3, HIDDEN)
        self.w_down = _parameter(EXPERTS, 8, HIDDEN)

    def forward(self, x):
        layer, (weights, expert_ids, _) = self.packed, sr.topk_route(x[:, :EXPERTS], 2)
        up, down = sr.LoRA(self.up_a, self.up_b, 0.75), sr.LoRA(self.down_a, self.down_b, 1.5)
        given = x, expert_ids, weights, layer.w_up
        return (
            sr.moe_experts(*given, layer.w_down, b_up=layer.b_up, b_down=layer.b_down, lora_up=up, lora_down=down),
            sr.moe_experts(*given, self.w_down, activation=sr.ClampedSwiGLU(1.5, 0.5), lora_down=down),
            sr.moe_experts(*given, layer.w_down, activation=nn.functional.glu, lora_up=up),
        )


class Sorted(nn.Module):
    """A dispatch of one's own, through dense and packed matrices."""

    def __init__(self):
        super().__init__()
        self.dense = sr.MoE(HIDDEN, 8, EXPERTS, 2, bias=True)
        self.packed = sr.MoE(HIDDEN, 8, EXPERTS, 2).quantize("fp8", block=(8, 16))

    def forward(self, x):
        dense, (weights, _, routing) = self.dense, sr.topk_route(x[:, :EXPERTS], 2)
        given = x[routing.gather_indx], routing.metadata.slice_sizes
        rows = sr.sorted_experts(*given, dense.w_up, dense.w_down, b_up=dense.b_up, b_down=dense.b_down)
        packed_rows = sr.sorted_experts(*given, self.packed.w_up, self.packed.w_down, activation="geglu")
        return sr.weighted_sum(rows, weights, routing), packed_rows


class Masked(nn.Module):
    """A layer with padding, which returns a `Routed`."""

    def __init__(self):
        super().__init__()
        self.layer = dense_layer("dense")

    def forward(self, x):
        out, routed = self.layer(x, mask=x[:, 0] < 1, return_routed=True)
        return out, routed, routed.balance_loss(), routed.z_loss()


class WeightsAsInput(nn.Module):
    def forward(self, x, w, sizes):
        return sr.ragged_matmul(x, w, sr.make_ragged_tensor_metadata(sizes, x.shape[0]))


def results(module, x):
    """The outputs' tensors, and the gradients of the sum of their squares."""
    x = x.clone().requires_grad_()
    outputs = [leaf for leaf in torch.utils._pytree.tree_leaves(module(x)) if isinstance(leaf, torch.Tensor)]
    loss = sum(output.square().sum() for output in outputs if output.requires_grad)
    inputs = {"x": x, **dict(module.named_parameters())}
    gradients = zip(inputs, torch.autograd.grad(loss, list(inputs.values()), allow_unused=True), strict=True)
    return {
        "outputs": [output.detach().clone() for output in outputs],
        "gradients": {name: gradient for name, gradient in gradients if gradient is not None},
    }


def export(name, module, *inputs):
    shapes = torch.export.ShapesCollection()
    shapes[inputs[0]] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(module, inputs, dynamic_shapes=shapes)
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it holds the paths of the machine
    torch.export.save(program, FOLDER / f"{name}.pt2")


def main():
    from safe_ragged.weights import LowRank  # not public, so a later release may keep it elsewhere

    torch.manual_seed(0)
    x, traced, layers = torch.randn(9, HIDDEN), torch.randn(5, HIDDEN), packed_layers()
    torch.save(layers, FOLDER / "layers.pt")
    torch.save({name: layer.state_dict() for name, layer in layers.items()}, FOLDER / "state_dicts.pt")

    programs = {"adapted": Adapted(), "sorted": Sorted(), "masked": Masked()}
    for name, module in (programs | {name: layers[name] for name in EXPORTED_LAYERS}).items():
        export(name, module, traced)
    values = {"x": x} | {name: results(module, x) for name, module in (layers | programs).items()}
    for name in LAYERS:
        if "rounded" in name:  # the release's gradient of the routing weights left out the rounding, and was wrong
            del values[name]["gradients"]["x"], values[name]["gradients"]["router.weight"]

    w = torch.randn(2, HIDDEN, 8)
    weights = {
        "mxfp4": sr.quantize(w, "mxfp4", quantize_input="e8m0"),
        "fp8": sr.quantize(w, "fp8", block=(4, 16)),
        "mxfp8": _mxfp8(w / 8),
        "int4": sr.quantize(w.half(), "int4"),
        "int4_zero_points": sr.quantize(w, "int4", group_size=16, zero_points=True),
    }
    torch.save(weights, FOLDER / "weights.pt")
    sizes = torch.tensor([2, 7])
    export("weights_as_input", WeightsAsInput(), traced, weights["int4_zero_points"], torch.tensor([2, 3]))
    values["sizes"] = sizes
    values["weights"] = {
        name: {"matrices": each.dequantize(), "product": WeightsAsInput()(x, each, sizes)}
        for name, each in weights.items()
    }

    a, b, routed = torch.randn(2, 4, 1), torch.randn(2, 1, 3), layers["dense"](x, return_routed=True)[1]
    routed = sr.Routed(routed.logits.detach(), routed.expert_ids, routed.counts, routed.sigmoid)
    instances = {"lora": sr.LoRA(a, b, 0.5), "low_rank": LowRank(a, b, 0.5, None), "routed": routed}
    torch.save(instances | {"gate": sr.ClampedSwiGLU(1.5, 0.5)}, FOLDER / "instances.pt")
    values["instances"] = {"a": a, "b": b, "losses": [routed.balance_loss(), routed.z_loss()]}
    torch.save(values, FOLDER / "values.pt")

    for name in MODULES:
        module = importlib.import_module(name)
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps({key: getattr(module, key) for key in module.__all__}))


if __name__ == "__main__":
    main()
