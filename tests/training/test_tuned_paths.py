# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What accelerators compute another way, against the plain way."""

import pytest
import torch

from seatrial.models import loss
from seatrial.models.mixtral.experts import all_at_once, one_by_one
from tests.ranks import Job


@pytest.mark.parametrize("counts", [[5, 0, 8, 3], [0, 0, 0, 0], [0, 0, 0, 17], [1, 1, 1, 1]])
def test_grouped_experts_equal_the_loop(counts):
    torch.manual_seed(0)
    inputs = [torch.randn(*size, requires_grad=True) for size in ((sum(counts), 8), (4, 16, 8), (4, 16, 8), (4, 8, 16))]
    outer, found = torch.randn(sum(counts), 8), []
    torch.use_deterministic_algorithms(True)  # It fills fresh memory with NaN, as the rows beyond the groups may be.
    try:
        for way in (one_by_one, all_at_once):
            output = way(inputs[0], torch.tensor(counts), *inputs[1:])
            found.append((output, *torch.autograd.grad(output, inputs, outer)))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("stance", ["force_eager", pytest.param("default", marks=pytest.mark.release)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_compiled_loss_equals_the_plain_one(dtype, stance, monkeypatch):
    monkeypatch.setattr(loss, "_LOGITS_ON_CPU", 1)
    torch.manual_seed(0)
    inputs = [torch.randn(*size, dtype=dtype, requires_grad=True) for size in ((2, 150, 16), (50, 16))]
    targets = torch.randint(50, (2, 150)).index_fill(1, torch.tensor([0, 7]), loss.IGNORED)
    with torch.compiler.set_stance(stance):
        values = [loss.chunked_cross_entropy(*inputs, targets, compiled=compiled) for compiled in (False, True)]
    torch.testing.assert_close(
        *((value, *torch.autograd.grad(value, inputs)) for value in values), rtol=0.01, atol=1e-4
    )
    torch.testing.assert_close(*values)


def test_a_fused_optimizer_clips_as_torch_does_and_only_in_its_next_step():
    source = """
    import copy, torch, seatrial
    seatrial.setup_torch("cpu", seed=0)
    ours = torch.nn.Linear(4, 4)
    theirs = copy.deepcopy(ours)
    def optimizers(model):
        return torch.optim.AdamW([model.weight], fused=True), torch.optim.SGD([model.bias], 0.1)
    pairs = [(model, optimizers(model)) for model in (ours, theirs)]
    for most in (0.1, None, 100, 0.5):
        inputs = torch.randn(4)
        for model, both in pairs:
            model(inputs).square().sum().backward()
            if most and model is ours:
                seatrial.distributed.clip_grad_norm_(model, most, optimizers=both)
            elif most:
                torch.nn.utils.clip_grad_norm_(model.parameters(), most)
            for each in both:
                each.step()
                each.zero_grad()
        states = ([model.bias, *both[0].state[model.weight].values()] for model, both in pairs)
        torch.testing.assert_close(*states)
    print("equal")
    """
    assert "equal" in Job(1, source).finish()


@pytest.mark.release
@pytest.mark.timeout(900)
def test_the_acceptances_training_has_the_same_losses_when_it_is_compiled():
    """The CPU poses as an accelerator, so its compiler stands in for theirs."""
    source = """
    import types, torch, seatrial
    from seatrial.acceptance.checks.training import Train
    from seatrial.distributed.runtime import world
    from seatrial.models import build
    from seatrial.probes import training
    seatrial.setup_torch("cpu")
    training.memory_for_rank, training.has_native_bf16 = lambda *_: 0, lambda _: False
    build.CPU = torch.device("meta")  # So the loss is compiled too.
    found = []
    for on_cpu in (True, False):
        faults = types.SimpleNamespace(tamper=lambda loss: loss)
        bench = types.SimpleNamespace(world=world(), faults=faults, on_cpu=on_cpu, time=lambda step: step() or 1)
        found.append(training.measure(bench, Train(0, 2)))
    assert [each.compiled for each in found] == [False, True], found
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 3  # The trial, a block and the loss.
    torch.testing.assert_close(*(each.losses for each in found), rtol=1e-4, atol=0)
    print("equal")
    """
    assert Job(2, source).finish().count("equal") == 2
