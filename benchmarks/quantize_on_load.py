"""The peak GPU memory of loading Qwen3-30B-A3B's shape through `QuantizeExperts`, and of a training step with LoRA.

    python -m benchmarks.quantize_on_load [--format nvfp4]

The dense checkpoint is a `state_dict` whose random matrices share their memory, so it needs no disk. The exit
status is 1 if the allocator had to reserve more than 24 GiB.
"""

import argparse
import time

import peft
import torch
import transformers

from safe_ragged.transformers import QuantizeExperts, register

from .loading import dense_tensors, qwen3_30b

LIMIT_GIB = 24


def load(config, format, device):
    options = {"quantization_config": QuantizeExperts(format), "device_map": device, "dtype": torch.bfloat16}
    return transformers.Qwen3MoeForCausalLM.from_pretrained(
        None, config=config, state_dict=dense_tensors(config), experts_implementation="safe_ragged", **options
    )


def train_step(model, n_tokens):
    """Rank 4 on both matrices of all experts, with checkpointing and AdamW. Return the loss."""
    model.gradient_checkpointing_enable()
    adapters = peft.LoraConfig(r=4, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    model = peft.get_peft_model(model, adapters).train()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), fused=True)
    ids = torch.randint(model.config.vocab_size, (1, n_tokens), device=model.device)
    for _ in range(2):  # the second has the optimizer's state beside its activations
        optimizer.zero_grad()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
    assert len(trained) == 4 * model.config.num_hidden_layers
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in trained.values())
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", default="nvfp4")
    arguments = parser.parse_args()
    register()
    start = time.perf_counter()
    model = load(qwen3_30b(48), arguments.format, "cuda")
    held, peak = torch.cuda.memory_allocated() / 2**30, torch.cuda.max_memory_allocated() / 2**30
    print(f"loaded in {time.perf_counter() - start:.0f} s: {held:.2f} GiB, at most {peak:.2f} GiB", flush=True)
    # Under this cap, the allocator gives back its cache as it would on a card of that size.
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, LIMIT_GIB * 2**30 / total))
    loss = train_step(model, 1024)
    peak, reserved = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
    print(f"steps of 1,024 tokens: loss {loss:.2f}, at most {peak:.2f} GiB allocated and {reserved:.2f} GiB reserved")
    print(f"on {torch.cuda.get_device_name()}")
    return int(reserved > LIMIT_GIB)


if __name__ == "__main__":
    raise SystemExit(main())
