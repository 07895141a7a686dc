"""Fine-tune the experts of a trained model with LoRA, through PEFT and transformers' Trainer.

    pip install ".[peft]"
    python examples/finetune/lora.py [--model NAME] [--text FILE]

By default it downloads Granite, 2.7 GB, and trains on Python's language reference. A checkpoint in MXFP4, FP8 or int4
keeps its experts packed. The adapter that it saves loads in plain PEFT.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from safe_ragged.transformers import register

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def add_adapter(model, rank):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=[], target_parameters=targets, task_type="CAUSAL_LM"
    )
    return get_peft_model(model, config)


def train(model, tokens, folder, steps, batch, length, learning_rate):
    """Train on pieces of one long sequence of tokens, and return each step's loss."""
    pieces = [{"input_ids": piece, "labels": piece} for piece in tokens.unfold(0, length, length)]
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=batch,
        learning_rate=learning_rate,
        gradient_checkpointing=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model, arguments, train_dataset=pieces)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--output", default="adapter", help="the folder for the adapter")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=2, help="sequences in a step")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    arguments = parser.parse_args()
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    if not 2 <= arguments.length <= len(tokens) or min(arguments.steps, arguments.batch) < 1:
        parser.error(f"expected a --length from 2 to the text's {len(tokens)} tokens, and positive --steps and --batch")

    set_seed(0)
    register()
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype, experts_implementation="safe_ragged")
    model = add_adapter(model, arguments.rank)
    model.print_trainable_parameters()
    options = arguments.steps, arguments.batch, arguments.length, arguments.learning_rate
    train(model, tokens, arguments.output, *options)
    model.save_pretrained(arguments.output)
    print(f"The adapter is in {arguments.output}.")


if __name__ == "__main__":
    main()
