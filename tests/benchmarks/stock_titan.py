# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""torchtitan 0.3's own trainer, with the model, batch, precision, recomputation and compiling of a run of ours.

It takes that run's folder, and logs each step's tokens a second. Its documents are long, so that its attention
is causal over the whole context, as ours is.
"""

import json
import sys
import tempfile
import types
from pathlib import Path

import tokenizers
import torch
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.config import CompileConfig, TrainingConfig
from torchtitan.distributed.activation_checkpoint import FullAC, SelectiveAC
from torchtitan.models.llama3 import model_registry
from torchtitan.models.llama3.config_registry import llama3_debugmodel
from torchtitan.tools.logging import init_logger

FLAVOURS = {"llama3_2_1b": "1B", "llama3_2_3b": "3B", "llama3_1_8b": "8B"}
WORDS = [f"w{number}" for number in range(200)]


def write_inputs(folder, tokens):
    vocabulary = {word: number for number, word in enumerate(["<s>", "</s>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "text").mkdir()
    text = " ".join(WORDS[number] for number in torch.randint(len(WORDS), (tokens,)).tolist())
    (folder / "text/train.jsonl").write_text((json.dumps({"text": text}) + "\n") * 8)  # One for each rank of a host.


def configured(ours, folder):
    config = llama3_debugmodel()
    if flavour := FLAVOURS.get(ours.model):
        config.model_spec = model_registry(flavour)
    config.loss = ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=ours.vocab_size))
    config.training = TrainingConfig(
        local_batch_size=ours.train_batch_size,
        seq_len=ours.max_context_width,
        steps=ours.max_steps,
        mixed_precision_param="bfloat16" if ours.bf16 else "float32",
    )
    config.compile = CompileConfig(enable=bool(ours.compile))
    recomputed = {True: FullAC.Config(), "selective": SelectiveAC.Config(), False: None}
    config.activation_checkpoint = recomputed[ours.activation_checkpointing]
    config.hf_assets_path, config.dump_folder = str(folder), str(folder / "outputs")
    config.dataloader.dataset_path = str(folder / "text")
    return config


def train(ours, adjust=lambda _config: None):
    init_logger()
    with tempfile.TemporaryDirectory(prefix="seatrial-") as name:
        write_inputs(Path(name), (ours.max_steps + 2) * ours.train_batch_size * ours.max_context_width)
        config = configured(ours, Path(name))
        adjust(config)
        trainer = config.build()
        parameters = sum(each.numel() for part in trainer.model_parts for each in part.parameters())
        if parameters != ours.parameters:
            sys.exit(f"its model has {parameters:,} parameters, and ours {ours.parameters:,}. It has {list(FLAVOURS)}.")
        trainer.train()
        trainer.close()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train(types.SimpleNamespace(**json.loads(Path(sys.argv[1], "result.json").read_text())["config"]))
