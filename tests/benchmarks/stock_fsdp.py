# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The usual FSDP2 recipe: transformers' model under fully_shard, default AdamW and gradient clipping.

It takes the folder of a run of ours, and trains that model on that kind of device, with the same batch and precision.
"""

import json
import os
import resource
import statistics
import sys
import time
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

result = json.loads(Path(sys.argv[1], "result.json").read_text())
ours, device = types.SimpleNamespace(**result["config"]), result["topology"]["device"]
if device != "cpu":
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(
    ",".join(f"{each}:{dist.get_default_backend_for_device(each)}" for each in sorted({"cpu", device}))
)
mixture = ("num_local_experts", "num_experts_per_tok", "router_aux_loss_coef") if ours.num_local_experts else ()
config = AutoConfig.for_model(
    "mixtral" if mixture else "llama",
    **{name: getattr(ours, name) for name in mixture},
    **({"output_router_logits": True} if mixture else {}),
    vocab_size=ours.vocab_size,
    hidden_size=ours.hidden_width,
    intermediate_size=ours.intermediate_size,
    num_hidden_layers=ours.num_layers,
    num_attention_heads=ours.num_heads,
    num_key_value_heads=ours.num_key_value_heads,
    tie_word_embeddings=ours.tie_embeddings,
    use_cache=False,
)
with torch.device(device):
    model = AutoModelForCausalLM.from_config(config)
if ours.activation_checkpointing:
    model.gradient_checkpointing_enable({"use_reentrant": False})
mesh = init_device_mesh(device, (dist.get_world_size(),))
policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if ours.bf16 else MixedPrecisionPolicy()
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh, mp_policy=policy)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

seconds = []
for _ in range(ours.max_steps):
    began = time.perf_counter()
    tokens = torch.randint(256, (ours.train_batch_size, ours.max_context_width)).to(device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()  # It waits for the device.
    seconds.append(time.perf_counter() - began)

resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
memory = torch.tensor(resident if device == "cpu" else torch.accelerator.max_memory_allocated()).to(device)
dist.all_reduce(memory, dist.ReduceOp.MAX)
if dist.get_rank() == 0:
    speed = tokens.numel() * dist.get_world_size() / statistics.median(seconds[1:])
    print(json.dumps({"tokens_per_second": speed, "peak_memory_bytes": memory.item()}), flush=True)
dist.destroy_process_group()
os._exit(0)  # Now and then, a thread of torch's aborts the process while Python shuts down.
