# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
import os
import sys

import pytest
import torch

from seatrial.models import loss as chunked
from seatrial.models import matmul
from seatrial.models.build import empty_model
from seatrial.spec.preset import find_preset, preset_files
from seatrial.training.schedule import DECAY_STYLES, Schedule
from tests.ranks import Job
from tests.support import FSDP, losses_of, run

PUBLISHED = {
    "llama3_2_1b": 1_235_814_400,
    "llama3_2_3b": 3_212_749_824,
    "llama3_1_8b": 8_030_261_248,
    "llama3_1_70b": 70_553_706_496,
    "llama2_7b": 6_738_415_616,
    "llama2_13b": 13_015_864_320,
    "llama2_70b": 68_976_648_192,
    "mathstral_7b": 7_248_023_552,
    "mixtral_8x7b": 46_702_792_704,
}
SAME_LOGITS = """
import sys, torch, transformers
from seatrial.models import build, pretrained
for source in sys.argv[1:]:
    ours = build.empty_model(pretrained.read_shape(source)).to_empty(device="cpu")
    pretrained.load_pretrained(ours, pretrained.weight_files(source))
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs, report = load(source, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    tokens = torch.randint(256, (1, 96), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = theirs(tokens).logits
        print("error", ((ours(tokens) - expected).norm() / expected.norm()).item())
"""


def errors_in(output):
    return [float(line.split()[1]) for line in output.splitlines() if line.startswith("error")]


def test_parameter_counts():
    counts = {
        name: sum(each.numel() for each in empty_model(find_preset(name).model).parameters()) for name in preset_files()
    }
    assert (
        counts == {name: find_preset(name).model.parameters for name in counts} and PUBLISHED.items() <= counts.items()
    )
    ladder = [counts[name] for name in ("debug", "small", "medium", "large", "xl", "xxl", "xxxl")]
    assert ladder == sorted(ladder) and (ladder[1], ladder[-1]) == pytest.approx((125e6, 10e9), rel=0.03)


def test_chunked_loss_equals_torchs_and_never_holds_all_logits(monkeypatch):
    monkeypatch.setattr(chunked, "chunk_rows", lambda *_: 7)
    product, rows = chunked.product, []
    monkeypatch.setattr(
        chunked,
        "product",
        lambda left, right: (rows.append(len(left)) if right.shape[1] == 50 else None) or product(left, right),
    )
    torch.manual_seed(0)
    hidden, weight, targets = (
        torch.randn(2, 16, 8, requires_grad=True),
        (30 * torch.randn(50, 8)).requires_grad_(),
        torch.randint(50, (2, 16)),
    )
    losses = (
        chunked.chunked_cross_entropy(hidden, weight, targets),
        torch.nn.functional.cross_entropy((hidden @ weight.T).flatten(0, 1), targets.flatten()),
    )
    torch.testing.assert_close(
        *([loss, *torch.autograd.grad(3 * loss, (hidden, weight))] for loss in losses), rtol=1e-4, atol=1e-4
    )
    assert rows == [7, 7, 7, 7, 4]


@pytest.mark.parametrize("outputs", [160, 512])
def test_the_onednn_layer_equals_torchs(monkeypatch, outputs):
    monkeypatch.setattr(matmul, "_PREFERS_ONEDNN", torch.backends.mkldnn.is_available())
    layer, inputs = matmul.Linear(128, outputs), torch.randn(2, 80, 128, requires_grad=True)
    results = (layer(inputs), torch.nn.functional.linear(inputs, layer.weight, layer.bias))
    ours, expected = (
        [each, *torch.autograd.grad(each.square().sum(), (inputs, *layer.parameters()))] for each in results
    )
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-3)


def test_exported_models_load_in_transformers_and_back_into_any_layout():
    flags = ("--device=cpu", "--bf16=0", "--max_steps=12", "--max_context_width=32", "--lr=1e-2")
    in_pieces = "from seatrial.models import stored; stored._FILE_BYTES = 400_000"
    Job(2, FSDP, *flags, "--export_to=v3", "--tie_embeddings=1", "--tp=2", "--output_dir=first").finish()
    Job(1, FSDP, *flags, "--export_to=mistral", "--model=debug", "--model_type=mistral", before=in_pieces).finish()
    assert len(os.listdir("mistral")) > 3
    Job(2, FSDP, *flags, "--max_steps=3", "--export_to=moe", "--model=moe_debug", "--ep=2", before=in_pieces).finish()
    errors = errors_in(Job(1, SAME_LOGITS, "v3", "mistral", "moe").finish())
    assert len(errors) == 3 and max(errors) < 1e-5
    for size, name in ((1, "one"), (2, "two")):
        Job(
            size, FSDP, *flags[:-1], "--max_steps=2", "--global_batch_size=8", "--init_from=v3", f"--output_dir={name}"
        ).finish()
    assert (
        losses_of("two") == pytest.approx(losses_of("one"), rel=1e-4)
        and losses_of("one")[0] < losses_of("first")[0] - 1
    )
    assert "has num_layers 2, not 5" in Job(1, FSDP, "--init_from=v3", "--num_layers=5").finish(2)


@pytest.mark.timeout(900)
def test_real_weights_give_the_logits_of_transformers():
    name, real_hub = "HuggingFaceTB/SmolLM2-135M-Instruct", {"HF_ENDPOINT": None}
    done = run(sys.executable, "-c", SAME_LOGITS, name, env=real_hub, code=None, timeout=800)
    if "does not answer" in done.stderr and not os.environ.get("CI"):
        pytest.skip(f"{name} is not cached, and the model hub cannot be reached")
    assert done.returncode == 0, done.stderr
    assert errors_in(done.stdout)[0] < 1e-4


def test_schedules_warm_up_and_end_at_the_minimum():
    curves = {style: [Schedule(1.0, 0.1, style, 100, 0.1).at(step) for step in range(1, 121)] for style in DECAY_STYLES}
    assert len({curve[30] for curve in curves.values()}) == 4 and curves["plateau"][70] < 1
    for style, curve in curves.items():
        assert (curve[4], curve[9], curve[99], curve[-1]) == pytest.approx(
            (0.5, 1, *[1 if style == "constant" else 0.1] * 2)
        )
