"""Write the models of transformers here, as a user of release 9d6fde9 would have. They are never made again.

PYTHONPATH=<a checkout of 9d6fde9> python tests/data/release_9d6fde9/make_models.py

Each folder of models/ has `model` and `adapter`, which `save_pretrained` wrote, `pickled.pt`, the adapted model as
`torch.save` wrote it, and `values.pt`, what the release computed. transformers was 5.27.1, and PEFT 0.22.0.
"""

import os
import pickletools
import tempfile
import zipfile
from pathlib import Path

import torch

from safe_ragged.peft import patch
from safe_ragged.transformers import register
from tests.support import checkpoints
from tests.support.adapters import adapted

FOLDER = Path(__file__).parent.resolve() / "models"
TINY = {"vocab_size": 12, "hidden_size": 32, "intermediate_size": 32}
QWEN = TINY | {"moe_intermediate_size": 32, "num_experts": 3}


def published_checkpoints(folder):
    three = TINY | {"num_local_experts": 3}
    return {
        "mxfp4": checkpoints._write(folder / "mxfp4", "gpt_oss", _mxfp4, _MXFP4, **three),
        "fp8": checkpoints.fp8(folder / "fp8", block=(16, 16), **QWEN),
        "fp8_with_fp4_experts": checkpoints.fp8(folder / "fp4", fp4=True, **QWEN),
        "int4": checkpoints.int4(folder / "int4", **QWEN)[0],
        "int4_zero_points": checkpoints.int4(folder / "zeros", "mixtral", symmetric=False, group_size=None, **three)[0],
    }


_KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
_MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": _KEPT}


def _mxfp4(key, w):
    if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        codes, scales = checkpoints._random_fp4(*w.mT.shape)
        return {f"{key}_blocks": codes.unflatten(-1, (-1, 16)), f"{key}_scales": scales}


def our_names(path):
    """The classes and functions of this library that a file of `torch.save` names, as "module:name"."""
    with zipfile.ZipFile(path) as archive:
        steps = pickletools.genops(archive.read(f"{Path(path).stem}/data.pkl"))
        found = {argument.replace(" ", ":") for opcode, argument, _ in steps if opcode.name == "GLOBAL"}
    return sorted(name for name in found if name.startswith("safe_ragged"))


@torch.no_grad()
def store(published):
    """Into the working directory, so that no file records another path than "model"."""
    checkpoints.load(published, dtype=torch.bfloat16).save_pretrained("model")
    model = checkpoints.load("model")
    ids = torch.tensor([[3, 7, 11, 4, 9, 5]])
    values = {"ids": ids, "logits": model(ids).logits, "state_dict": model.state_dict()}
    model = adapted(patch(model), modules=["q_proj"]).eval()
    model.save_pretrained("adapter")
    torch.save(model, "pickled.pt")
    torch.save(values | {"adapted_logits": model(ids).logits, "names": our_names("pickled.pt")}, "values.pt")
    Path("adapter/README.md").unlink()


def main():
    register()
    with tempfile.TemporaryDirectory() as folder:
        for name, published in published_checkpoints(Path(folder)).items():
            (FOLDER / name).mkdir(parents=True)
            os.chdir(FOLDER / name)
            store(published)


if __name__ == "__main__":
    main()
