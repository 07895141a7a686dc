"""Train a small DeepSeek-style language model on the bytes of a text, and plot its loss and its experts' load.

    python train.py
    torchrun --standalone --nproc-per-node 2 train.py    # the experts sharded over the processes

The default text is the Python language reference, which comes with Python. The plot needs matplotlib.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from safe_ragged import MoE
from safe_ragged.distributed import shard_experts

HIDDEN, N_HEADS, CONTEXT, N_LAYERS = 64, 4, 32, 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, N_HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention, self.moe_norm = nn.RMSNorm(HIDDEN), Attention(), nn.RMSNorm(HIDDEN)
        self.moe = MoE(
            HIDDEN, inner=32, n_experts=16, k=3, score="sigmoid", choice_bias=True, n_groups=4, k_groups=2, scale=2.5,
            router_dtype=torch.float32, shared_inner=32,
        )  # fmt: skip

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        out, routed = self.moe(self.moe_norm(x), return_routed=True)
        return x + out, routed


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, HIDDEN), nn.Parameter(torch.randn(CONTEXT, HIDDEN))
        self.blocks = nn.ModuleList(Block() for _ in range(N_LAYERS))
        self.norm, self.head = nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, 256)

    def forward(self, tokens, group):
        """The loss on each next byte, the losses that tame the routers, and each layer's tokens for each expert."""
        x, extra, counts = self.embedding(tokens[:, :-1]) + self.positions, 0, []
        for block in self.blocks:
            x, routed = block(x)
            extra = extra + 1e-3 * routed.balance_loss(group=group) + 1e-4 * routed.z_loss(group=group)
            counts.append(routed.counts)
        return cross_entropy(self.head(self.norm(x)).mT, tokens[:, 1:]), extra, torch.stack(counts)


def train(model, text, n_steps, batch, group=None):
    """Yield each step's loss and counts, over all ranks. Each rank takes its part of the same batches."""
    rank, n_ranks = (0, 1) if group is None else (group.rank(), group.size())
    optimizer, generator = torch.optim.AdamW(model.parameters(), lr=3e-3), torch.Generator().manual_seed(0)
    for _ in range(n_steps):
        starts = torch.randint(len(text) - CONTEXT, (n_ranks, batch // n_ranks, 1), generator=generator)[rank]
        loss, extra, counts = model(text[starts + torch.arange(CONTEXT + 1)].long(), group)
        (loss + extra).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach() / n_ranks
        if group is not None:
            dist.all_reduce(loss, group=group)
            dist.all_reduce(counts, group=group)
        for block, its_counts in zip(model.blocks, counts, strict=True):
            block.moe.update_choice_bias(its_counts, rate=3e-3)
        yield loss.item(), counts.cpu()


def plot(losses, loads, path):
    """`loads` is `[steps, experts]`."""
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(losses)
    left.set(title="Loss", xlabel="step", ylabel="nats per byte")
    right.plot(loads, linewidth=0.7)
    right.set(title="Load of each expert in the last layer", xlabel="step", ylabel="tokens, over the mean", ylim=0)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=32, help="sequences in a step, over all processes")
    parser.add_argument("--ep", type=int, help="the processes that share one set of experts; all by default")
    parser.add_argument("--plot", type=Path, default=Path("training.png"))
    arguments, n_ranks = parser.parse_args(), int(os.environ.get("WORLD_SIZE", 1))
    data = arguments.text.read_bytes() if arguments.text else "\n".join(topics.values()).encode()
    ep = arguments.ep or n_ranks
    if len(data) <= CONTEXT or arguments.steps < 1:
        parser.error(f"expected a text of more than {CONTEXT} bytes, and at least one step")
    if arguments.batch < 1 or arguments.batch % n_ranks or n_ranks % ep:
        parser.error(f"expected the {n_ranks} processes to divide --batch, and --ep to divide them")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.manual_seed(0)
    model, group = Model().to(device), None
    # Inductor, the default, needs a C++ compiler on the CPU.
    options = {"fullgraph": True, "backend": "inductor" if device == "cuda" else "aot_eager"}
    if "RANK" in os.environ:
        mesh = dist.init_device_mesh(device, (n_ranks // ep, ep), mesh_dim_names=("dp", "ep"))
        for block in model.blocks:  # FSDP's hooks run between the graphs
            block.attention.compile(**options)
            block.moe.compile(**options)
            fully_shard(shard_experts(block.moe, mesh["ep"]), mesh=mesh["dp"])
        fully_shard(model, mesh=mesh)
        group = dist.group.WORLD
    else:
        model.compile(**options)

    is_first = group is None or group.rank() == 0
    text, losses, loads = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device), [], []
    for step, (loss, counts) in enumerate(train(model, text, arguments.steps, arguments.batch, group), 1):
        losses.append(loss)
        loads.append(counts[-1] / counts[-1].float().mean())
        if is_first and (step in (1, arguments.steps) or step % 20 == 0):
            print(f"step {step:4}  loss {loss:.4f}  busiest expert {loads[-1].max():.2f} times the mean", flush=True)
    if is_first:
        plot(losses, torch.stack(loads), arguments.plot)
        print(f"Wrote {arguments.plot}")
    if group is not None:
        dist.barrier()  # Gloo can abort a process that exits straight after a collective
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
