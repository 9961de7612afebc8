# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Tensor and sequence parallelism for the Llama, applied from outside."""

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)

from seatrial.distributed.device import CPU
from seatrial.distributed.fsdp import wrap_model_for_fsdp
from seatrial.distributed.layout import Layout
from seatrial.distributed.runtime import world
from seatrial.models.llama.model import Llama
from seatrial.models.llama.weights import empty_llama
from seatrial.spec.preset import Shape


class _Replicated(ParallelStyle):
    """Every rank computes the same. It puts the weights on the mesh, since a fused optimizer wants just one."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def enter(_module: nn.Module, inputs: Any, mesh: DeviceMesh) -> Any:
            return DTensor.from_local(inputs[0], mesh, [Replicate()], run_check=False)

        return distribute_module(module, device_mesh, None, enter, lambda _module, output, _mesh: output.to_local())


def tensor_parallel_plan(shape: Shape, sequence_parallel: bool) -> dict[str, ParallelStyle]:
    # Between the layers, each rank holds either all of the context or its own stretch.
    between = Shard(1) if sequence_parallel else Replicate()
    norm = SequenceParallel if sequence_parallel else _Replicated
    plan: dict[str, ParallelStyle] = {
        "embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "norm": norm(),
        "layers.*.input_layernorm": norm(),
        "layers.*.post_attention_layernorm": norm(),
        "layers.*.self_attn": PrepareModuleInput(
            input_layouts=(between, None), desired_input_layouts=(Replicate(), None)
        ),
        "layers.*.mlp": PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate()),
    }
    for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        plan[f"layers.*.{name}"] = ColwiseParallel()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        plan[f"layers.*.{name}"] = RowwiseParallel(output_layouts=between)
    return plan | ({} if shape.tie_embeddings else {"lm_head": ColwiseParallel()})


def sharded_llama(shape: Shape, layout: Layout, **options: Any) -> Llama:
    """Built on the meta device and sharded there, so no rank ever holds it whole. Its weights are not set yet."""
    model = wrap_model_for_fsdp(
        empty_llama(shape),
        sharding_strategy="hybrid",
        shard_size=layout.shards,
        tp=layout.tp,
        tp_plan=tensor_parallel_plan(shape, layout.sequence_parallel),
        **options,
    )
    return model.to_empty(device=CPU if options.get("cpu_offload") else world().device)
