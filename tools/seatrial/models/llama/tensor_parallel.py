# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Tensor and sequence parallelism for the Llama, applied from outside."""

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from seatrial.distributed.layout import Layout
from seatrial.models.llama.model import Llama
from seatrial.spec.preset import Shape


class _Replicated(ParallelStyle):
    """Every rank computes the same. It puts the weights on the mesh, since a fused optimizer wants just one."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def enter(_module: nn.Module, inputs: Any, mesh: DeviceMesh) -> Any:
            return DTensor.from_local(inputs[0], mesh, [Replicate()], run_check=False)

        return distribute_module(module, device_mesh, None, enter, lambda _module, output, _mesh: output.to_local())


class _ByVocabulary(ParallelStyle):
    """Only the weight is split. The loss does its own collectives."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module.weight = nn.Parameter(distribute_tensor(module.get_parameter("weight"), device_mesh, [Shard(0)]))
        return module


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
    return plan | ({} if shape.tie_embeddings else {"lm_head": _ByVocabulary()})


def split_tensors(model: Llama, layout: Layout, mesh: DeviceMesh) -> None:
    parallelize_module(model, mesh["tp"], tensor_parallel_plan(model.shape, layout.sequence_parallel))


def tensor_sizes(shape: Shape, context: int, asked: Layout) -> dict[str, int]:
    sizes = {"query heads": shape.num_heads, "kv heads": shape.kv_heads, "intermediate units": shape.intermediate_size}
    stretch = {"context tokens": context // asked.cp} if asked.sequence_parallel and context >= asked.cp else {}
    return sizes | {"vocabulary entries": shape.vocab_size} | stretch
