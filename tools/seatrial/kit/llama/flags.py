# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The flags that size a Llama and its run. What is not given comes from the preset."""

import argparse

import msgspec

from seatrial.base.errors import UsageError
from seatrial.base.flags import Parser, integer, number, switch
from seatrial.data import hub
from seatrial.distributed.layout import STRATEGIES
from seatrial.models.llama.pretrained import read_shape
from seatrial.spec.preset import MAX_LAYERS, MODEL_TYPES, Preset, RunDefaults, Shape, find_preset
from seatrial.spec.records import DATA, load
from seatrial.training.optimizer import DECAY_STYLES

_SIZE, _RATE = integer(1, 10**7), number(0, 1)


def add_llama_flags(parser: Parser) -> None:
    """For every case that trains the Llama."""
    parser.set_defaults(seed=None)
    add = parser.add_argument_group("model (defaults come from the preset)").add_argument
    add("--model", help="a preset, from debug (the default) to llama3_1_70b, or the path of one")
    add("--model_type", type=str.lower, choices=MODEL_TYPES, help="sets RoPE; without --model, AWS's defaults apply")
    for size in ("vocab_size", "hidden_width", "num_heads", "num_key_value_heads", "intermediate_size"):
        add(f"--{size}", type=_SIZE, metavar="N")
    add("--num_layers", type=integer(1, MAX_LAYERS), metavar="N")
    add("--tie_embeddings", type=switch, metavar="0|1")
    add = parser.add_argument_group("data").add_argument
    add("--dataset", help="builtin; a file or folder of text, JSON Lines or Parquet; or a hub data set")
    add("--dataset_config_name", help="for a hub data set")
    add("--tokenizer", help="bytes, a hub name, or a tokenizer.json")
    add("--max_context_width", type=_SIZE, metavar="N")
    add("--train_batch_size", type=_SIZE, metavar="N", help="sequences in one micro-batch")
    add("--global_batch_size", type=_SIZE, metavar="N", help="sequences a step over all ranks, reached by accumulation")
    add = parser.add_argument_group("optimizer").add_argument
    add("--max_steps", type=integer(1), metavar="N")
    add("--lr", type=_RATE)
    add("--min_lr", type=_RATE, help="default: a tenth of --lr")
    add("--lr_decay_style", type=str.lower, choices=DECAY_STYLES, default="cosine")
    add("--lr_decay_iters", type=integer(1), metavar="N", help="default: --max_steps")
    add("--warmup", type=_RATE, help="as a fraction of --lr_decay_iters")
    add("--weight_decay", type=_RATE)
    add("--beta1", type=number(0, 0.999999), default=0.9)
    add("--beta2", type=number(0, 0.999999), default=0.95)
    add("--grad_clip", type=number(0, 1e9), default=1.0, help="0 turns it off")
    add("--logging_freq", type=integer(1), default=1, metavar="N")


def add_fsdp_flags(parser: Parser) -> None:
    add = parser.add_argument_group("parallelism and memory").add_argument
    add("--sharding_strategy", type=str.lower, choices=STRATEGIES, default="full")
    add("--shard_size", type=_SIZE, metavar="N", help="ranks that share one replica under hybrid (default: one host's)")
    add("--tp", type=_SIZE, default=1, metavar="N", help="tensor-parallel ranks")
    add("--sequence_parallel", action="store_true")
    add("--bf16", type=switch, metavar="0|1", help="default: on where the device computes it natively")
    for name in ("activation_checkpointing", "offload_activations", "cpu_offload"):
        add(f"--{name}", type=switch, metavar="0|1")
    add("--compile", action="store_true", help="torch.compile each block")
    add("--plan", action="store_true", help="print the parameter count, mesh and memory, and allocate nothing")
    add("--world_size", type=_SIZE, metavar="N", help="for --plan and `seatrial prepare`: the ranks to plan for")
    add = parser.add_argument_group("validation, checkpoints and weights").add_argument
    add("--epochs", type=integer(1), metavar="N", help="stop after this many passes over the data")
    add("--validation_freq", type=integer(0), metavar="N", help="default: never")
    add("--validation_batches", type=integer(1), default=10, metavar="N")
    add("--val_batch_size", type=_SIZE, metavar="N")
    add("--checkpoint_freq", type=integer(0), metavar="N", help="the last step is saved too; 0 saves only when stopped")
    add("--checkpoint_keep", type=integer(1), default=3, metavar="N")
    add("--checkpoint_dir", metavar="DIR", help="default: checkpoints/ in the run's folder")
    add("--resume_from_checkpoint", metavar="DIR", help="a folder of checkpoints, or one checkpoint")
    add("--init_from", metavar="NAME|DIR", help="start from a hub model, or a folder of safetensors")
    add("--export_to", metavar="DIR", help="write the trained model for transformers")


def resolve(args: argparse.Namespace) -> Shape:
    """Fill in `args` from the preset, and return the model's shape."""
    pretrained = getattr(args, "init_from", None)
    like_aws = args.model_type and not args.model and not pretrained
    preset = load(DATA / "aws_defaults.toml", Preset) if like_aws else find_preset(args.model or "debug")
    stated = {name: value for name in Shape.__struct_fields__ if (value := getattr(args, name, None)) is not None}
    shape, defaults = msgspec.structs.replace(preset.model, **stated), preset.run
    if pretrained:
        asked = msgspec.structs.asdict(shape.completed()) if args.model else stated
        shape = read_shape(pretrained)
        sizes = (name for name in asked if name in args and name != "model_type")
        if clashes := [
            f"{name} {getattr(shape, name)}, not {asked[name]}" for name in sizes if asked[name] != getattr(shape, name)
        ]:
            raise UsageError(f"--init_from {pretrained} has {'; '.join(clashes)}")
        if not args.model:  # The debug preset's learning rate would wreck trained weights.
            defaults = msgspec.structs.replace(defaults, lr=RunDefaults().lr)
        if args.tokenizer is None and hub.optional_file_of(pretrained, "tokenizer.json"):
            args.tokenizer = pretrained
    if args.dataset not in (None, defaults.dataset):
        defaults = msgspec.structs.replace(defaults, dataset_config_name=None)
    shape = shape.completed()
    for name, value in (msgspec.structs.asdict(defaults) | msgspec.structs.asdict(shape)).items():
        if getattr(args, name, False) is None:
            setattr(args, name, value)
    args.min_lr = args.lr / 10 if args.min_lr is None else args.min_lr
    return shape
