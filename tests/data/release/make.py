"""Write the files beside this script, as a user of release 42bccb0 would have. They are never made again.

PYTHONPATH=<a checkout of 42bccb0> python tests/data/release/make.py
"""

import importlib
import pickle
from pathlib import Path

import torch

import safe_ragged as sr
from safe_ragged import compat

FOLDER = Path(__file__).parent
LAYERS = {
    "plain": {},
    "biased": {"bias": True, "router_bias": True, "choice_bias": True, "score": "sigmoid", "normalize": False},
    "clamped": {"bias": True, "activation": sr.ClampedSwiGLU(1.5, 0.5)},
    "callable": {"bias": True, "activation": torch.nn.GELU(), "gated": False},
}


class Steps(torch.nn.Module):
    """The functions below the layer, with the classes that they return."""

    def __init__(self):
        super().__init__()
        self.w, self.bias = torch.nn.Parameter(torch.randn(4, 16, 8) / 4), torch.nn.Parameter(torch.randn(4, 8))
        self.register_buffer("slice_map", torch.tensor([1, -1, 0, -1]))

    def forward(self, x):
        weights, expert_ids, routing = sr.topk_route(x[:, :4], 2)
        rows = sr.ragged_matmul(x, self.w, routing.metadata, bias=self.bias, gather_indx=routing.gather_indx)
        metadata = sr.make_ragged_tensor_metadata(routing.metadata.slice_sizes, 2 * x.shape[0])
        local = sr.remap_ragged_tensor_metadata(metadata, self.slice_map)
        return weights, rows, local, sr.route(expert_ids, 2, expert_map=self.slice_map), compat.topk(x[:, :4], 2)


class Upstream(torch.nn.Module):
    """Each function that `call_upstream` serves, with objects, sizes, a dtype and a Triton function as arguments."""

    def forward(self, x, w, sizes):
        from triton_kernels import matmul, swiglu

        metadata = sr.make_ragged_tensor_metadata(sizes, x.shape[0])
        specs = matmul.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"), reduction_n=2)
        options = {"precision_config": matmul.PrecisionConfig(out_dtype=x.dtype)}
        fused = compat.matmul(x, w, None, metadata, fused_activation=matmul.FusedActivation(specs, (1.5, 2.0)))
        pre = compat.matmul(x, w, None, metadata, c=x.new_zeros(x.shape[0], w.shape[2]), **options)
        apart = compat.swiglu(pre, 1.5, swiglu.PrecisionConfig(limit=2.0))
        return compat.reduce(torch.stack([fused, apart], 1), 1)[0]


def results(module, x):
    """The outputs' tensors, and the gradients of the sum of their squares."""
    x = x.clone().requires_grad_()
    outputs = torch.utils._pytree.tree_leaves(module(x))
    outputs = [output for output in outputs if output is not None]
    loss = sum(output.square().sum() for output in outputs if output.requires_grad)
    inputs = {"x": x, **dict(module.named_parameters())}
    gradients = dict(zip(inputs, torch.autograd.grad(loss, list(inputs.values())), strict=True))
    return {"outputs": [output.detach().clone() for output in outputs], "gradients": gradients}


def export(name, module, *inputs):
    shapes = [{0: torch.export.Dim.DYNAMIC}] + [None] * (len(inputs) - 1)
    program = torch.export.export(module, inputs, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of the machine
    torch.export.save(program, FOLDER / f"{name}.pt2")


def main():
    torch.manual_seed(0)
    x, traced = torch.randn(21, 16), torch.randn(5, 16)
    layers = {name: sr.MoE(16, 8, 4, 2, **options) for name, options in LAYERS.items()}
    layers["biased"].choice_bias.normal_(0, 0.2)
    torch.save(layers, FOLDER / "layers.pt")
    torch.save({name: layer.state_dict() for name, layer in layers.items()}, FOLDER / "state_dicts.pt")

    values = {"x": x}
    for name, module in (layers | {"steps": Steps()}).items():
        export(name, module, traced)
        values[name] = results(module, x)

    rows, w, sizes = torch.randn(21, 64).bfloat16(), torch.randn(2, 64, 32).bfloat16() / 8, torch.tensor([4, 17])
    export("upstream", Upstream(), rows[:9].clone(), w, sizes)
    pre = torch.cat([part.float() @ matrix.float() for part, matrix in zip(rows.split([4, 17]), w, strict=True)])
    values["upstream"] = {"inputs": [rows, w, sizes], "output": 2 * sr.ClampedSwiGLU(1.5, 2.0)(pre)}
    torch.save(values, FOLDER / "values.pt")

    for name in ("safe_ragged", "safe_ragged.compat", "safe_ragged.transformers"):
        module = importlib.import_module(name)
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps({key: getattr(module, key) for key in module.__all__}))
    torch.save(instances(), FOLDER / "instances.pt")


def instances():
    """One object of each public class that is no module."""
    layout = sr.PaddedLayout([(3,), (2, 5)], multiple=4, min_padding=1)
    routing = sr.route(torch.tensor([[0, -1], [3, 1]]), 4)
    chosen = compat.topk(torch.tensor([[0.0, 1, 2], [5, 3, 4]]), 2, apply_softmax=False)
    status = compat.Status("safe_ragged", "a reason", False, None, False)
    return {"layout": layout, "routing": routing, "chosen": chosen, "status": status, "gate": sr.ClampedSwiGLU(1.5, 2)}


if __name__ == "__main__":
    main()
