# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What an FSDP run will need, worked out before anything is allocated."""

import argparse
import os
from dataclasses import dataclass

import torch

from seatrial.base.console import size_text
from seatrial.base.errors import UsageError
from seatrial.cluster.ranks import detect_ranks
from seatrial.distributed import device as devices
from seatrial.distributed.layout import Layout, choose_layout, split_batch
from seatrial.models.llama.loss import chunk_rows
from seatrial.spec.preset import Shape

_PLANNED_RANKS_PER_HOST = 8


@dataclass(frozen=True)
class Plan:
    shape: Shape
    layout: Layout
    bf16: bool
    on_cpu: bool
    memory: dict[str, float]
    """Bytes on one rank's device, by purpose."""

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size_text(size)}" for name, size in self.memory.items())
        return (
            f"Parameters: {self.shape.parameters:,}\nMesh: {self.layout}\nEstimated memory per rank:"
            f" {size_text(sum(self.memory.values()))} in {'bf16' if self.bf16 else 'fp32'} ({parts})"
        )

    def require_fit(self, device: torch.device, ranks_on_host: int) -> None:
        # Activations are the roughest part of the estimate, so only half of them count here.
        least = self.memory["weights and optimizer"] + self.memory["gathered weights"] + self.memory["activations"] / 2
        room = devices.memory_for_rank(device, ranks_on_host)
        if least > room:
            raise UsageError(
                f"this run needs at least {size_text(least)} on each rank, which has {size_text(room)}. Use more ranks,"
                " --activation_checkpointing 1, or a smaller model, context or batch; --plan shows the effect."
            )


def make_plan(
    args: argparse.Namespace, shape: Shape, size: int, ranks_per_host: int, *, on_cpu: bool, bf16: bool
) -> Plan:
    split = {"query heads": shape.num_heads, "kv heads": shape.kv_heads, "intermediate units": shape.intermediate_size}
    split |= {"vocabulary entries": shape.vocab_size} | (
        {"context tokens": args.max_context_width} if args.sequence_parallel else {}
    )
    layout = choose_layout(
        size,
        ranks_per_host,
        strategy=args.sharding_strategy,
        shard_size=args.shard_size,
        tp=args.tp,
        sequence_parallel=args.sequence_parallel,
        split_by_tp=split,
    )
    micro_batch = args.train_batch_size
    if args.global_batch_size:
        micro_batch, _ = split_batch(args.global_batch_size, layout.data_parallel, micro_batch)
    tokens, width, tp = micro_batch * args.max_context_width, 2 if bf16 else 4, layout.tp
    stream = shape.hidden_width / (tp if layout.sequence_parallel else 1)
    inside = (3 * shape.hidden_width + 3 * shape.kv_heads * shape.head_width + 4 * shape.intermediate_size) / tp
    block = tokens * width * (4 * stream + inside)
    kept = (
        0
        if args.offload_activations and not on_cpu
        else tokens * width * stream
        if args.activation_checkpointing
        else block
    )
    words = shape.vocab_size // tp
    outside_blocks = shape.parameters - shape.num_layers * shape.block_parameters
    shard = shape.parameters / layout.shards / tp
    memory = {
        # fp32 weights, gradients and Adam's two moments.
        "weights and optimizer": 0 if args.cpu_offload and not on_cpu else 16 * shard,
        "gathered weights": (outside_blocks + 2 * shape.block_parameters) / tp * (width + 4),
        "activations": shape.num_layers * kept + block,
        "loss": min(tokens, chunk_rows(words, on_cpu)) * words * (4 + width) + words * shape.hidden_width * (4 + width),
    }
    return Plan(
        shape,
        layout,
        bf16,
        on_cpu,
        memory | ({"checkpoint copy": 12 * shard} if on_cpu and args.checkpoint_freq else {}),
    )


def plan_ahead(args: argparse.Namespace, shape: Shape) -> Plan:
    """For `--plan`. A cluster that is not there is taken to have 8 accelerators a host, unless `--device cpu`."""
    ranks = detect_ranks(os.environ)
    if args.world_size:
        on_cpu = args.device == devices.CPU.type
        bf16 = not on_cpu if args.bf16 is None else args.bf16
        return make_plan(
            args, shape, args.world_size, min(args.world_size, _PLANNED_RANKS_PER_HOST), on_cpu=on_cpu, bf16=bf16
        )
    device, _ = devices.choose_device(args.device, ranks, os.environ)
    bf16 = devices.has_native_bf16(device) if args.bf16 is None else args.bf16
    return make_plan(args, shape, ranks.size, ranks.local_size, on_cpu=device == devices.CPU, bf16=bf16)
