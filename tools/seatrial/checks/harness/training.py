# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A few training steps of a split Llama, beside the same steps of the plain one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from seatrial.checks.harness.trial import Trial
from seatrial.distributed.layout import Layout
from seatrial.distributed.runtime import gather
from seatrial.models import parity
from seatrial.models.llama.model import Llama
from seatrial.models.llama.parallel import sharded_llama
from seatrial.models.llama.weights import initialise, plain_llama
from seatrial.results.result import FAIL, Check
from seatrial.spec.preset import Shape

SEED = 0
_STEPS = 3
_LEARNING_RATE = 0.1


@dataclass(frozen=True)
class Split:
    model: Llama
    step: Callable[[torch.Tensor], torch.Tensor | None]
    """Forward and backward on this rank's samples. Returns their mean loss, where this rank has it."""
    tp: int = 1
    data_parallel: bool = True


def tiny_shape(layers: int = 2, tp: int = 1) -> Shape:
    sizes = {"vocab_size": 128 * tp, "hidden_width": 64 * tp, "intermediate_size": 128 * tp}
    return Shape(num_layers=layers, num_heads=4 * tp, num_key_value_heads=2 * tp, **sizes).completed()  # type: ignore[arg-type]


def stepper(model: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    def step(batch: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(batch[:, :-1], batch[:, 1:])
        loss.backward()
        return loss

    return step


def sharded_split(trial: Trial, layout: Layout) -> Split:
    model = sharded_llama(tiny_shape(tp=layout.tp), layout)
    initialise(model, SEED, trial.world.device)
    return Split(model, stepper(model), layout.tp)


def compare_with_one_process(trial: Trial, name: str, split: Split, samples: int = 2) -> list[Check]:
    """Plain SGD, since Adam would hide a wrong factor in the gradients."""
    world, shape = trial.world, split.model.shape
    reference = plain_llama(shape, SEED, world.device)
    part, parts = (world.rank // split.tp, world.size // split.tp) if split.data_parallel else (0, 1)
    own_rows = slice(part * samples, (part + 1) * samples)
    seen, expected_queries = (
        _watch_queries(split.model, trial.faults.tamper),
        _watch_queries(reference, lambda output: output),
    )
    optimizers = [torch.optim.SGD(model.parameters(), _LEARNING_RATE) for model in (split.model, reference)]
    limit, worst = parity.tolerance(world.device), 0.0
    for step in range(1, _STEPS + 1):
        batch = torch.randint(
            shape.vocab_size, (samples * parts, 16 * split.tp + 1), generator=torch.Generator().manual_seed(step)
        )
        loss = split.step(batch[own_rows].to(world.device))
        expected = parity.plain_loss(reference, batch.to(world.device))
        expected.backward()
        losses = [each for each in gather(None if loss is None else loss.item()) if each is not None]
        loss_error = parity.relative_error(torch.tensor(losses).mean(), expected)
        errors = gather(parity.worst_gradient(parity.gradients_of(split.model), parity.gradients_of(reference)))
        worst = max(worst, loss_error, max(errors)[0])
        if worst > limit:
            # Collectives spread a wrong value to all ranks. It began where a layer's output first differs.
            layers = gather(
                min(_differing(seen, expected_queries, own_rows, world.rank % split.tp, limit), default=None)
            )
            first = min((layer for layer in layers if layer is not None), default=None)
            origins = [
                rank
                for rank, layer in enumerate(layers)
                if layer == first and (first is not None or errors[rank][0] > limit)
            ]
            detail = (
                f"at step {step} the loss is off by {loss_error:.1e} and the gradient of {max(errors)[1]} by"
                f" {max(errors)[0]:.1e}; the limit is {limit:g}"
            )
            return [
                trial.verdict(name, origins, "", detail) if 0 < len(origins) < world.size else Check(name, FAIL, detail)
            ]
        for optimizer, queries in zip(optimizers, (seen, expected_queries), strict=True):
            optimizer.step()
            optimizer.zero_grad()
            for outputs in queries.values():
                outputs.clear()
    return [
        trial.verdict(
            name,
            (),
            f"{_STEPS} steps equal one process's: loss and gradients within {worst:.1e}, of {limit:g} allowed",
            "",
        )
    ]


def _watch_queries(model: Llama, tamper: Callable[[torch.Tensor], torch.Tensor]) -> dict[int, list[torch.Tensor]]:
    outputs: dict[int, list[torch.Tensor]] = {int(index): [] for index in model.layers}
    for index, block in model.layers.items():

        def keep(
            _module: object, _inputs: object, output: torch.Tensor, kept: list[torch.Tensor] = outputs[int(index)]
        ) -> torch.Tensor:
            output = tamper(output)
            kept.append(output.detach())
            return output

        block.get_submodule("self_attn.q_proj").register_forward_hook(keep)
    return outputs


def _differing(
    seen: dict[int, list[torch.Tensor]],
    expected: dict[int, list[torch.Tensor]],
    rows: slice,
    column_part: int,
    limit: float,
) -> Iterator[int]:
    for layer, outputs in seen.items():
        # A pipeline's first forward pass only works out the shapes, so count from the end.
        ours = torch.cat(outputs)[rows.start - rows.stop :]
        if parity.relative_error(ours, expected[layer][0][rows].split(ours.shape[-1], -1)[column_part]) > limit:
            yield layer
