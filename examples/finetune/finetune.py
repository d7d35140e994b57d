"""Fine-tunes a causal language model from Hugging Face on a text file."""

from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from treadle import ConfigError, SerialIterator, Trainer
from treadle_torch import StandardUpdater, join


def read_blocks(text: Path, model: str, block_size: int) -> torch.Tensor:
    """The file's tokens in rows of `block_size`. What is left over is dropped."""
    try:
        content = text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"experiment.text: {text} must be a UTF-8 text file: {error}") from None
    tokens = AutoTokenizer.from_pretrained(model)(content, verbose=False)["input_ids"]
    count = len(tokens) // block_size
    if count < 2:
        raise ConfigError(
            f"experiment.text: {text} has {len(tokens)} tokens, and training and validation need "
            f"{block_size} each: give more text, or a smaller block_size"
        )
    return torch.tensor(tokens[: count * block_size]).view(count, block_size)


def build(
    text: Path,
    model: str = "distilbert/distilgpt2",
    block_size: int = 128,
    batch_size: int = 2,
    accumulate: int = 4,
    lr: float = 5e-5,
    device: str = "auto",
    precision: str = "fp32",
    shard: bool = True,
) -> Trainer:
    blocks = read_blocks(text, model, block_size)
    held_out = max(1, len(blocks) // 20)
    train, validation = (
        {"input_ids": part, "labels": part} for part in (blocks[:-held_out], blocks[-held_out:])
    )
    network = AutoModelForCausalLM.from_pretrained(model).train()
    if shard and (size := join().size) > 1:  # else each of torchrun's ranks holds the whole model
        gpus = device != "cpu" and torch.cuda.is_available()
        mesh = init_device_mesh("cuda" if gpus else "cpu", (size,))
        layers = [m for m in network.modules() if type(m).__name__ in network._no_split_modules]
        for module in (*layers, network):
            fully_shard(module, mesh=mesh)
    updater = StandardUpdater(
        network,
        torch.optim.AdamW(network.parameters(), lr),
        device=device,
        precision=precision,
        accumulate=accumulate,
        clip_norm=1.0,
    )
    return Trainer(
        updater,
        SerialIterator(train, batch_size, shuffle=True),
        eval_data={"validation": SerialIterator(validation, batch_size)},
    )
