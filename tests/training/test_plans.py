# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""From flags to a shape and a plan, with nothing allocated."""

import json
import re

import msgspec
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from seatrial import kit
from seatrial.base.errors import UsageError
from seatrial.distributed.device import CPU
from seatrial.distributed.layout import Layout
from seatrial.distributed.recompute import recompute
from seatrial.kit import llama
from seatrial.models.build import plain_model
from seatrial.models.families import family_of
from seatrial.models.outlook import fit_remark, plan_ahead
from seatrial.spec.preset import find_preset, preset_files
from seatrial.training.schedule import Schedule
from tests.support import script

# Every flag that AWS's lines for Mixtral and Mathstral have, and the ones that its case takes besides.
LIKE_AWS = """
--model_type=mixtral --vocab_size=32000 --hidden_width=4096 --intermediate_size=14336 --num_layers=32 --num_heads=32
--num_key_value_heads=8 --max_context_width=32768 --train_batch_size=4 --val_batch_size=4 --max_training_steps=200
--resid_pdrop=0.1 --embd_pdrop=0.1 --attn_pdrop=0.1 --summary_first_pdrop=0.1 --initializer_range=0.02
--rotary_pct=0.25 --rotary_emb_base=10000 --plateau=0.0 --limit_all_gathers=1 --same_seed=0
--activation_loading_horizon=2 --tensorboard_dir=board --peak_tflops_per_gpu=989 --offload_activation=1
"""


def resolved(line):
    parser = kit.case_parser("")
    llama.add_llama_flags(parser)
    llama.add_fsdp_flags(parser)
    args = parser.parse(line.split())
    return args, llama.resolve(args)


def planned(line):
    return plan_ahead(*resolved(line))


def test_aws_flags_are_honoured_or_named():
    args, shape = resolved(LIKE_AWS)
    assert shape == msgspec.structs.replace(find_preset("mixtral_8x7b").model, rope_theta=1e4).completed()
    assert (args.max_steps, args.offload_activations, args.activation_checkpointing) == (200, True, True)
    idle = "resid_pdrop embd_pdrop attn_pdrop summary_first_pdrop rotary_pct limit_all_gathers"
    idle += " activation_loading_horizon same_seed plateau val_batch_size"
    assert args.inapplicable == [f"--{name}" for name in idle.split()]
    assert planned(f"{LIKE_AWS} --world_size=32").micro_batch == 2

    args, shape = resolved("--model_type=gpt2 --resid_pdrop=0.3 --same_seed=1")
    assert json.loads(shape.config)["resid_pdrop"] == 0.3 and args.inapplicable == []
    assert resolved("--model_type=gpt_neox")[1].intermediate_size == 4 * 768

    level = Schedule.of(resolved("--lr_decay_style=plateau --plateau=0.7 --warmup=0.1 --max_steps=100 --lr=1")[0])
    assert [level.at(step) for step in (5, 80, 90, 100)] == pytest.approx([0.5, 1, 0.55, 0.1])


def test_presets_recompute_only_what_they_must():
    lines = (f"--model=llama3_1_8b --world_size=32 --device_memory={size}" for size in (64, 48, 32))
    assert [planned(line).recompute for line in lines] == [False, "selective", True]
    assert planned("--model=llama3_1_8b --world_size=32 --device_memory=141 --activation_checkpointing=1").recompute
    for name in (name for name in preset_files() if find_preset(name).launch):
        plan = planned(f"--model={name} --world_size=32")
        assert find_preset(name).run.compile == "auto" and plan.total < 80 << 30, name


def test_experts_and_stretches_shrink_the_plan_and_idle_experts_count_no_flops():
    whole, split = (planned(f"--model=mixtral_8x7b --world_size=32 {flags}") for flags in ("", "--ep=8 --cp=2"))
    assert split.layout == Layout(1, 32, cp=2, ep=8) and split.layout.data_parallel == 16
    assert split.memory["gathered weights"] < whole.memory["gathered weights"] / 3
    assert whole.shape.flops_per_token(0) / 6 == pytest.approx(12.75e9, rel=0.01)  # 12.9B with the embedding.
    assert planned("--model=mixtral_8x7b --world_size=32 --ep=8 --sharding_strategy=hybrid").layout.shards == 8


@pytest.mark.parametrize("name", ["debug", "moe_debug"])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(name):
    shape = find_preset(name).model.completed()
    model, tokens, kept = plain_model(shape, 0, CPU), torch.arange(256).view(2, 128), {}
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}

    def count(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model(tokens)
    measured = sum(size for place, size in kept.items() if place not in weights) / 4 / tokens.numel()
    assert shape.num_layers * family_of(shape).activations(shape, Layout(), "plain").block == pytest.approx(
        measured, rel=0.15
    )


def test_selective_checkpointing_repeats_no_product():
    def operators_of_backward(how):
        model, tokens, called = plain_model(find_preset("debug").model, 0, CPU), torch.arange(16)[None], []
        for block in model.layers.values():
            recompute(block, how)
        loss = model(tokens).sum()

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
                called.append(operator.__name__.partition(".")[0])
                return operator(*arguments, **options or {})

        with Counting():
            loss.backward()
        return called.count("mm") + called.count("_linear_pointwise"), called.count("silu")

    (needed, none), selective, (repeated, _) = map(operators_of_backward, (False, "selective", True))
    assert none == 0 and selective == (needed, 2) and repeated > needed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model=debug --cp=3", "4 query heads, 128 context tokens. These would work: --cp 1 with 12"),
        ("--model=moe_debug --ep=3", "12 shards, 4 experts. These would work: --ep 1, --ep 2, --ep 4"),
        ("--model=moe_debug --num_experts_per_tok=5", "more than num_local_experts 4"),
        ("--model=moe_debug --fp8=1", "without --fp8"),
        ("--model=debug --num_local_experts=4", "llama_v3 has no experts"),
        ("--model_type=qwen3 --cp=2", "qwen3 runs as a model of transformers, without --cp. It has: FSDP, --fp8."),
        ("--model_type=qwen3 --tp=2", "without --tp"),
        ("--model_type=gptneox", "Did you mean gpt_neox?"),
        ("--model_type=bert", "is no causal model"),
        ("--model_type=mistral --model_config=sliding_windw=4", "Did you mean sliding_window?"),
        ("--model_type=mistral --model_config=hidden_act=gelu", "expected a key and its JSON"),
        ('--model_type=mistral --model_config=sliding_window="wide"', "transformers cannot build this mistral"),
        ("--activation_checkpointing=some", "expected 0, 1 or selective or auto"),
        ("--model_type=gpt2 --model_config=n_positions=64", "has 64 positions, fewer than --max_context_width 2048"),
        ("--model_type=gpt2 --attn_pdrop=0.1 --rotary_pct=1", "--rotary_pct would change nothing: this gpt2 has no"),
        ("--model_type=qwen3_moe --num_local_experts=4", "num_experts_per_tok 8 is more than this qwen3_moe's 4"),
        (
            "--model_type=qwen3_moe --intermediate_size=8 --model_config=moe_intermediate_size=4",
            "--intermediate_size w",
        ),
        ("--model_type=qwen2 --num_layers=2 --model_config=num_hidden_layers=3", "both a flag and --model_config"),
        ("--init_from=./quantized", "is quantized"),
        ("--init_from=./custom", "nor a causal model of transformers"),
    ],
)
def test_refusals(line, message):
    script("quantized/config.json", '{"model_type": "llama", "quantization_config": {"bits": 4}}')
    script("custom/config.json", '{"model_type": "of_my_own", "auto_map": {"AutoModelForCausalLM": "code.Model"}}')
    with pytest.raises(UsageError) as refusal:
        planned(f"{line} --world_size=12")
    assert message in str(refusal.value)


def test_a_shapes_identity_has_what_it_computes_and_a_presets_experts_reach_transformers():
    line = "--model=moe_debug --model_type=qwen3_moe"
    plain = resolved(line)[1].identity
    assert plain["config.num_local_experts"] == 4 and not any("version" in key or "path" in key for key in plain)
    for flag in ("--rotary_emb_base=7", "--num_experts_per_tok=1", "--router_aux_loss_coef=0.001"):
        other = resolved(f"{line} {flag}")[1].identity
        assert other.keys() == plain.keys() and other != plain
    assert resolved(f"{line} --initializer_range=0.5")[1].identity == plain


def test_a_plan_says_whether_it_fits_and_on_how_many_ranks_it_would():
    def remark(line):
        return fit_remark(*resolved(f"--model=llama3_1_70b {line}"))

    assert remark("--world_size=8").startswith("It does not fit in the 80")
    ranks = int(re.search(r"on (\d+) such ranks", remark("--world_size=8"))[1])
    assert remark(f"--world_size={ranks}").startswith("It fits") and "would fit" in remark(f"--world_size={ranks // 2}")
    assert "More ranks alone would not help" in remark("--world_size=8 --device_memory=8")
