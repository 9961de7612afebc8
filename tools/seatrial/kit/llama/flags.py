# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The flags that size a model and its run. What is not given comes from the preset."""

import argparse
import json
from typing import Any

from seatrial.base.flags import Parser, integer, number, path_text, switch
from seatrial.distributed.layout import STRATEGIES
from seatrial.spec.preset import MAX_LAYERS, MODEL_TYPES
from seatrial.training.schedule import DECAY_STYLES

_SIZE, _RATE = integer(1, 10**7), number(0, 1)


def add_llama_flags(parser: Parser) -> None:
    """For every case that trains on text."""
    parser.set_defaults(seed=None)
    add = parser.add_argument_group("model (defaults come from the preset)").add_argument
    add("--model", help="a preset, from debug (the default) to llama3_1_70b, or the path of one")
    add(
        "--model_type",
        type=str.lower,
        help=f"{', '.join(MODEL_TYPES)}, or a type of transformers. Without --model, AWS's defaults apply",
    )
    for size in ("vocab_size", "hidden_width", "num_heads", "num_key_value_heads", "intermediate_size"):
        add(f"--{size}", type=_SIZE, metavar="N")
    add("--num_layers", type=integer(1, MAX_LAYERS), metavar="N")
    add("--tie_embeddings", type=switch, metavar="0|1")
    add = parser.add_argument_group("data").add_argument
    add("--dataset", help="builtin; a file or folder of text, JSON Lines or Parquet; or a hub data set")
    add("--dataset_config_name", help="the part of a hub data set, or of a folder that has several")
    add("--tokenizer", help="bytes, a hub name, a folder or a tokenizer.json")
    add("--max_context_width", type=_SIZE, metavar="N")
    add("--train_batch_size", type=_SIZE, metavar="N", help="sequences in one micro-batch")
    add("--global_batch_size", type=_SIZE, metavar="N", help="sequences a step over all ranks, reached by accumulation")
    add = parser.add_argument_group("optimizer").add_argument
    add("--max_steps", "--max_training_steps", type=integer(1), metavar="N")
    add("--lr", type=_RATE)
    add("--min_lr", type=_RATE, help="default: a tenth of --lr")
    add("--lr_decay_style", type=str.lower, choices=DECAY_STYLES, help="default: cosine")
    add("--lr_decay_iters", type=integer(1), metavar="N", help="default: --max_steps")
    add("--warmup", type=_RATE, help="as a fraction of --lr_decay_iters")
    add("--weight_decay", type=_RATE)
    add("--beta1", type=number(0, 0.999999), help="default: 0.9")
    add("--beta2", type=number(0, 0.999999), help="default: 0.95")
    add("--grad_clip", type=number(0, 1e9), help="default: 1; 0 turns it off")
    add("--logging_freq", type=integer(1), default=1, metavar="N")


def add_fsdp_flags(parser: Parser) -> None:
    _add_model_flags(parser)
    add = parser.add_argument_group("parallelism and memory").add_argument
    add("--sharding_strategy", type=str.lower, choices=STRATEGIES, default="full")
    add("--shard_size", type=_SIZE, metavar="N", help="ranks that share one replica under hybrid (default: one host's)")
    add("--tp", type=_SIZE, default=1, metavar="N", help="tensor-parallel ranks")
    add("--sequence_parallel", action="store_true")
    add("--cp", type=_SIZE, default=1, metavar="N", help="ranks that share each sequence")
    add("--ep", type=_SIZE, default=1, metavar="N", help="ranks that share out the experts")
    add("--bf16", type=switch, metavar="0|1", help="default: on where the device computes it natively")
    add("--fp8", **_switch_or("emulate"), default=False, help="the blocks' products in float8, through torchao")
    add("--activation_checkpointing", **_switch_or("selective", "auto"), help="auto recomputes as little as fits")
    add("--offload_activations", "--offload_activation", type=switch, metavar="0|1")
    add("--cpu_offload", type=switch, metavar="0|1")
    add("--compile", **_switch_or("auto"), nargs="?", const=True, help="each block; with auto, on accelerators")
    add("--plan", action="store_true", help="print the parameter count, mesh and memory, and allocate nothing")
    add("--world_size", type=_SIZE, metavar="N", help="for --plan and `seatrial prepare`: the ranks to plan for")
    add("--device_memory", type=number(1e-6, 1e6), metavar="GIB", help="to plan for (default: the device's, or 80)")
    add = parser.add_argument_group("validation, checkpoints and weights").add_argument
    add("--epochs", type=integer(1), metavar="N", help="stop after this many passes over the data")
    add("--validation_freq", type=integer(0), metavar="N", help="default: never")
    add("--validation_batches", type=integer(1), metavar="N", help="default: 10")
    add("--val_batch_size", type=_SIZE, metavar="N")
    add("--checkpoint_freq", type=integer(0), metavar="N", help="the last step is saved too; 0 saves only when stopped")
    add("--checkpoint_keep", type=integer(1), metavar="N", help="default: 3")
    add("--checkpoint_dir", type=path_text, metavar="DIR", help="default: checkpoints/ in the run's folder")
    add("--resume_from_checkpoint", type=path_text, metavar="DIR", help="a folder of checkpoints, or one checkpoint")
    add("--init_from", metavar="NAME|DIR", help="start from a hub model, or a folder of safetensors")
    add("--assistant_only_loss", action="store_true", help="learn only completions, and the assistant's turns")
    add("--keep_best", action="store_true", help="also keep the checkpoint with the lowest validation loss")
    add("--export_to", type=path_text, metavar="DIR", help="write the trained model for transformers")
    _add_aws_flags(parser)


def _add_model_flags(parser: Parser) -> None:
    add = parser.add_argument_group("experts, and models of transformers").add_argument
    add("--num_local_experts", type=integer(1, 4096), metavar="N", help="of each block (mixtral: 8)")
    add("--num_experts_per_tok", type=integer(1, 4096), metavar="N", help="mixtral: 2")
    add(
        "--router_aux_loss_coef",
        type=_RATE,
        help="the balancing loss's weight (mixtral: 0.02; a model of transformers: none)",
    )
    add(
        "--model_config",
        type=_setting,
        action="append",
        metavar="KEY=JSON",
        help="for transformers' config; repeatable",
    )


def _add_aws_flags(parser: Parser) -> None:
    add = parser.add_argument_group(
        "AWS's other flags (where they have no effect, only AWS's command lines take them)"
    ).add_argument
    add("--initializer_range", type=number(1e-9, 1), help="the initial weights' deviation")
    add("--rotary_emb_base", type=number(1, 1e12), help="RoPE's theta")
    add("--rotary_pct", type=_RATE, help="the share of each head that RoPE turns, for gpt_neox and its kin")
    for name in ("resid_pdrop", "embd_pdrop", "attn_pdrop", "summary_first_pdrop"):
        add(f"--{name}", type=_RATE)
    add("--same_seed", type=switch, metavar="0|1", help="whether all ranks draw the same dropout")
    add("--plateau", type=_RATE, help="the share of --lr_decay_iters at the full rate (default: half the decay)")
    add("--limit_all_gathers", type=switch, metavar="0|1")
    add("--activation_loading_horizon", type=integer(0), metavar="N")


def _switch_or(*words: str) -> dict[str, Any]:
    def convert(text: str) -> bool | str:
        if text.lower() not in ("0", "1", *words):
            raise argparse.ArgumentTypeError(f"expected 0, 1 or {' or '.join(words)}, got {text!r}")
        return switch(text) if text.isdecimal() else text.lower()

    return {"type": convert, "metavar": "|".join(("0", "1", *words))}


def _setting(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    try:
        return key, json.loads(value)
    except ValueError:
        example = """sliding_window=4096 or hidden_act='"gelu"'"""
        raise argparse.ArgumentTypeError(f"expected a key and its JSON, such as {example}, got {text!r}") from None
