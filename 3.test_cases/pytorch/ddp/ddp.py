#!/usr/bin/env python3
# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Train an MLP on MNIST with DistributedDataParallel, and end in a verdict."""

import argparse
import math
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from seatrial.base.console import progress, say
from seatrial.base.errors import UsageError
from seatrial.base.flags import integer
from seatrial.data import mnist
from seatrial.data.mnist_download import fetch, images_for
from seatrial.distributed import wrap_model_for_ddp
from seatrial.distributed.runtime import gather
from seatrial.models import matmul
from seatrial.results.result import SKIP, Check
from seatrial.training import snapshot
from seatrial.training.arguments import case_parser, entry_point, parse_case_flags
from seatrial.training.run import Run
from seatrial.training.verdicts import nothing_to_train, replicas_agree, require_finite

WIDTHS = {"debug": 512, "small": 1024, "medium": 2048, "large": 4096, "xl": 8192, "xxl": 12288, "xxxl": 16384}
CLASSES = 10


class MLP(nn.Module):
    def __init__(self, width: int, linear: type[nn.Linear] = nn.Linear) -> None:
        super().__init__()
        self.linear_relu_stack = nn.Sequential(
            linear(mnist.PIXELS, width), nn.ReLU(), linear(width, width), nn.ReLU(), linear(width, CLASSES)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.linear_relu_stack(images.flatten(1))
        return logits


def parse_args() -> argparse.Namespace:
    parser = case_parser(__doc__)
    add = parser.add_argument
    add("--total_epochs", type=integer(1, 10**6), default=10)
    add("--save_every", type=integer(1), default=1, help="epochs between snapshots")
    add("--batch_size", type=integer(1, 10**6), default=32, help="samples a step on each rank")
    add("--checkpoint_path", default="./snapshot.pt", help="{output_dir} in it stands for the run's folder")
    add("--dataset", type=str.lower, choices=mnist.DATASETS, help="default: mnist, or digits if it cannot be had")
    add("--data_dir", type=Path, default=mnist.default_folder(), help="IDX files, flat or in torchvision's layout")
    add("--model", type=str.lower, choices=WIDTHS, default="debug", help="a wider model loads the network more")
    return parse_case_flags(parser)


@torch.no_grad()
def test_accuracy(run: Run, model: nn.Module, images: mnist.Images) -> float:
    pixels, labels = (part[run.world.rank :: run.world.size] for part in images.test)
    correct = (model(images.normalised(pixels)).argmax(1) == labels).sum()
    return sum(gather(int(correct))) / len(images.test[1])


def train(run: Run, args: argparse.Namespace) -> None:
    world, history = run.world, run.history
    model = MLP(WIDTHS[args.model], matmul.Linear).to(world.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    path = Path(args.checkpoint_path.replace("{output_dir}", str(run.output_dir)))
    done = snapshot.restore(path, model, optimizer)
    if done.epoch >= args.total_epochs and not run.restarted:
        raise nothing_to_train(f"{path} has finished {done.epoch} epochs", "--total_epochs")
    if done.dataset and args.dataset not in (None, done.dataset):
        raise UsageError(f"{path} was trained on {done.dataset}, not {args.dataset}. Pass another --checkpoint_path.")
    if done.epoch or done.step:
        run.say(f"Resuming training from snapshot at Epoch {done.epoch}")

    images = images_for(run, done.dataset or args.dataset, args.data_dir).to(world.device)
    done.dataset, done.seed = images.name, args.seed if done.seed is None else done.seed
    steps_per_epoch = math.ceil(len(images.train[1]) / world.size / args.batch_size)
    if done.epoch and not done.step:  # AWS's snapshots hold neither the step nor a first loss.
        done.step, done.first_loss = done.epoch * steps_per_epoch, math.log(CLASSES)
    ddp_model = wrap_model_for_ddp(model)
    flops_per_sample = 6 * sum(parameter.numel() for parameter in model.parameters())
    history.measure_mfu(torch.float32)
    run.describe(dataset=images.name)
    run.start_training(done.step, world_sizes=list(range(1, world.size + 1)))

    while done.epoch < args.total_epochs:
        with history.timing("data"):
            inputs, labels = images.epoch(done.seed * 10**6 + done.epoch, done.samples_done, world.rank, world.size)
            batches = list(zip(inputs.split(args.batch_size), labels.split(args.batch_size), strict=True))
        step_losses, stopping = [], False
        with progress(f"Epoch {done.epoch}", len(batches), shown=world.rank == 0) as advance:
            for batch, targets in batches:
                done.step += 1
                run.begin_step(done.step)
                optimizer.zero_grad()
                loss = run.faults.tamper(F.cross_entropy(ddp_model(batch), targets))
                loss.backward()
                optimizer.step()
                step_losses.append(loss.detach())  # Read once an epoch: reading it now would stall the device.
                advance(1)
                if stopping := run.stop_requested():
                    break

        losses = torch.stack(step_losses).tolist()
        require_finite(losses, first_step=done.step - len(losses) + 1)
        if done.first_loss is None:
            done.first_loss = statistics.fmean(gather(losses[0]))
        losses = (done.losses[world.rank % len(done.losses)] if done.losses else []) + losses
        if len(step_losses) < len(batches):
            done.samples_done += len(step_losses) * args.batch_size * world.size
            done.losses = gather(losses)
        else:
            mean = statistics.fmean(losses)
            say(
                f"[RANK {world.rank}] Epoch {done.epoch} | Batchsize: {args.batch_size} | "
                f"Steps: {len(losses)} | Loss: {mean:.3f}"
            )
            with history.timing("evaluation"):
                accuracy = test_accuracy(run, model, images)
            history.count(samples=len(labels), flops=flops_per_sample * len(labels))
            history.update({"loss": mean}, done.step, epoch=done.epoch, accuracy=accuracy)
            done.last_loss = statistics.fmean(gather(mean))
            done.epoch, done.samples_done, done.losses = done.epoch + 1, 0, None
        if stopping or done.epoch % args.save_every == 0 or done.epoch == args.total_epochs:
            with history.timing("checkpoint"):
                snapshot.save(path, model, optimizer, done)
        if stopping:
            raise run.interruption(done.step)

    accuracy = test_accuracy(run, model, images)
    run.check(loss_fell(done))
    run.check(replicas_agree(model))
    run.check(images.accuracy_check(accuracy, done.step))
    run.result.summary |= {"loss": done.last_loss, "accuracy": accuracy, "steps": done.step}
    if args.use_mlflow and world.rank == 0:  # With torch's own layers, so that it loads without seatrial.
        run.model = MLP(WIDTHS[args.model])
        run.model.load_state_dict(model.state_dict())


def loss_fell(done: snapshot.Progress) -> Check:
    if done.step < 5 or done.first_loss is None or done.last_loss is None:
        return Check("loss", SKIP, "finite, but the run is too short to tell whether it falls")
    detail = f"finite; {done.first_loss:.3f} untrained, {done.last_loss:.3f} in the last epoch"
    return Check.of("loss", done.last_loss < 0.99 * done.first_loss, detail)


@entry_point
def main() -> None:
    args = parse_args()
    if args.prepare:
        name = args.dataset or "mnist"
        fetch(name, args.data_dir)
        say(f"{name} is ready: {len(mnist.load(name, args.data_dir).train[1]):,} training images")
        return
    with Run("ddp", args) as run:
        train(run, args)


if __name__ == "__main__":
    main()
