# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A few training steps of a split model, against the same steps of the plain one."""

import functools
import statistics

import msgspec

from seatrial.acceptance.crew import Outcome
from seatrial.acceptance.orders import Order
from seatrial.acceptance.trial import Procedure, Stage, Trial
from seatrial.results.findings import Finding, judged
from seatrial.results.result import SKIP, Check

_LARGEST_DEGREE = 16
_PIPELINE_STAGES = 16  # Every rank also runs the whole model, which has a layer for each stage.
# bf16 keeps 8 bits, and measures about 1e-2. A lost or doubled contribution is an error of 0.1 or more.
_BF16_TOLERANCE = 6e-2


class Compared(msgspec.Struct, frozen=True):
    """One step on one rank. Errors are relative."""

    loss: float | None
    expected_loss: float
    gradient_error: float
    gradient: str
    layer_errors: dict[int, float]


class Parity(Order[list[Compared]], frozen=True):
    probe = "parity"
    answer = list[Compared]
    split: str
    tp: int = 1
    bf16: bool = False
    cp: int = 1
    ep: int = 1


def tolerance(trial: Trial) -> float:
    """For fp32. On CPUs the splits measure below 2e-6; accelerators also pick kernels by shape and add atomically."""
    return 1e-4 if trial.on_cpu else 1e-3


def _compare(name: str, order: Parity, trial: Trial, most: int | None = None) -> list[Check]:
    limit, outcomes = _BF16_TOLERANCE if order.bf16 else tolerance(trial), trial.together(order, most=most)
    judgements = [judge(trial, outcome, limit) for outcome in outcomes]
    steps, worst = len(outcomes[0].answers[0]), max(error for error, _ in judgements)
    good = f"{steps} steps equal one process's: loss and gradients within {worst:.1e}, of {limit:g} allowed"
    return [judged(name, [finding for _, findings in judgements for finding in findings], good)]


def judge(trial: Trial, outcome: Outcome[list[Compared]], limit: float) -> tuple[float, list[Finding]]:
    worst = 0.0
    for step, ranks in enumerate(zip(*outcome.answers, strict=True), 1):
        loss = statistics.fmean(each.loss for each in ranks if each.loss is not None)
        loss_error = abs(loss / statistics.median(each.expected_loss for each in ranks) - 1)
        furthest = max(ranks, key=lambda each: each.gradient_error)
        worst = max(worst, loss_error, furthest.gradient_error)
        if worst <= limit:
            continue
        # Collectives spread a wrong value to all ranks. It began where a layer's output first differs.
        firsts = [
            min((layer for layer, error in each.layer_errors.items() if error > limit), default=None) for each in ranks
        ]
        first = min((layer for layer in firsts if layer is not None), default=None)
        origins = [
            seat
            for seat, layer, each in zip(outcome.seats, firsts, ranks, strict=True)
            if layer == first and (first is not None or each.gradient_error > limit)
        ]
        measured = (
            f"at step {step} the loss is off by {loss_error:.1e} and the gradient of {furthest.gradient} by"
            f" {furthest.gradient_error:.1e}"
        )
        return worst, trial.blame_together(origins, outcome.seats, measured, f"at most {limit:g}")
    return worst, []


def _split(name: str, trial: Trial) -> list[Check]:
    """Tensor parallelism stays inside a host. The all-to-alls of the others reach as far as they can."""
    size = len(trial.seats)
    degrees = [degree for degree in range(2, _LARGEST_DEGREE + 1) if size % degree == 0]
    if not degrees:
        return [Check(name, SKIP, f"no degree from 2 to {_LARGEST_DEGREE} divides {size} ranks")]
    inside = trial.crew.per_node if trial.crew.per_node in degrees else degrees[0]
    order = msgspec.structs.replace(Parity("fsdp"), **{name: inside if name == "tp" else degrees[-1]})
    return _compare(name, order, trial)


def _pipeline(trial: Trial) -> list[Check]:
    if len(trial.seats) == 1:
        return [Check("pipeline", SKIP, "one rank makes no pipeline")]
    return _compare("pipeline", Parity("pipeline"), trial, _PIPELINE_STAGES)


_procedure = functools.partial(Procedure, stage=Stage.WHOLE, probes=("parity",))
_EQUAL = "give the loss and gradients of one process."
DDP = _procedure(
    "ddp", f"A few steps with DistributedDataParallel {_EQUAL}", functools.partial(_compare, "ddp", Parity("ddp"))
)
FSDP = _procedure("fsdp", f"A few steps with FSDP2 {_EQUAL}", functools.partial(_compare, "fsdp", Parity("fsdp")))
TP = _procedure(
    "tp",
    f"A few steps with tensor and sequence parallelism inside each host, and FSDP across, {_EQUAL}",
    functools.partial(_split, "tp"),
)
CP = _procedure("cp", f"A few steps with context parallelism across hosts {_EQUAL}", functools.partial(_split, "cp"))
EP = _procedure(
    "ep", f"A few steps of a mixture with its experts spread across hosts {_EQUAL}", functools.partial(_split, "ep")
)
PIPELINE = _procedure("pipeline", f"A few steps with one pipeline stage on each rank {_EQUAL}", _pipeline)
BF16 = _procedure(
    "bf16",
    "A few steps with FSDP2 in bf16 stay within its rounding of one fp32 process.",
    functools.partial(_compare, "bf16", Parity("fsdp", bf16=True)),
    in_test=False,
)
