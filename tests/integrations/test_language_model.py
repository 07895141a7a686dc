"""examples/language_model trains as its plain PyTorch twin does, in one process and in two."""

import copy
import re
import runpy
import sys

import pytest
import torch

from safe_ragged import Routed
from tests.support import oracle
from tests.support.manual import ROOT
from tests.support.torchrun import torchrun

pytest.importorskip("matplotlib")

SCRIPT = str(ROOT / "examples" / "language_model" / "train.py")


def plain_layer(layer):
    def forward(x, return_routed):
        tokens = x.flatten(0, 1)
        logits = layer.router(tokens)
        scores = logits.sigmoid()
        groups = (scores + layer.choice_bias).unflatten(1, (layer.n_groups, -1))
        losers = groups.topk(2).values.sum(2).topk(layer.n_groups - layer.k_groups, largest=False).indices
        ids = (
            groups.scatter(1, losers[..., None].expand(-1, -1, groups.shape[2]), -9.0).flatten(1).topk(layer.k).indices
        )
        weights = layer.scale * scores.gather(1, ids) / scores.gather(1, ids).sum(1, keepdim=True)
        out = oracle.experts(tokens, ids, weights, layer.w_up, layer.w_down)
        out = out + layer.shared_down(oracle.swiglu(layer.shared_up(tokens)))
        return out.view(x.shape), Routed(logits, ids, ids.flatten().bincount(minlength=layer.n_experts), sigmoid=True)

    return forward


def test_the_loss_follows_a_plain_twins(device):
    example = runpy.run_path(SCRIPT)
    model = example["Model"]().to(device)
    twin = copy.deepcopy(model)
    for block in twin.blocks:
        block.moe.forward = plain_layer(block.moe)
    text = torch.tensor(list("\n".join(example["topics"].values()).encode()), device=device)
    got, expected = (torch.tensor([loss for loss, _ in example["train"](m, text, 40, 8)]) for m in (model, twin))
    # Rounding can give a token another expert, and from then on the runs differ by that much.
    torch.testing.assert_close(got, expected, rtol=2e-3, atol=0)
    assert got[-5:].mean() < 0.6 * got[0]


def test_two_processes_print_the_losses_of_one(tmp_path, monkeypatch, capfd):
    arguments = "--steps", "5", "--batch", "4", "--plot"
    monkeypatch.setattr(sys, "argv", [SCRIPT, *arguments, str(tmp_path / "one.png")])
    runpy.run_path(SCRIPT, run_name="__main__")
    torchrun(2, tmp_path, SCRIPT, *arguments, "two.png")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", capfd.readouterr().out)]
    assert len(losses) == 4 and losses[2:] == pytest.approx(losses[:2], rel=1e-3) and losses[1] < losses[0]
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("one.png", "two.png"))
