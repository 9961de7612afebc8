# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Where the weights of a `transformers` model come from and go to. The library knows each model's ways."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import nn

from seatrial.base.console import some
from seatrial.base.errors import UsageError
from seatrial.distributed.fsdp import listed_modules, whole
from seatrial.distributed.runtime import watchdog, world
from seatrial.models.library.model import LibraryModel
from seatrial.models.library.shape import library, meta_model
from seatrial.models.weights import keep_own_part, seed_for


@torch.no_grad()
def initialise(model: LibraryModel, seed: int, device: torch.device, _deviation: float | None) -> None:
    """A twin of the model is initialised one block at a time. Its config has the deviation."""
    twin, ours = meta_model(model.shape.config), dict(model.inner.named_parameters())
    names = {module: name for name, module in twin.named_modules()}
    for modules in _pieces(twin):
        for module in modules:
            for parameter in module.to_empty(device=device, recurse=False).parameters(recurse=False):
                parameter.fill_(torch.nan)
        torch.manual_seed(seed_for(names[modules[0]], seed))
        for module in reversed(modules):  # Children first: a parent may rescale them.
            twin._init_weights(module)
        for module in modules:
            for name, value in module.named_parameters(names[module], recurse=False):
                if value.isnan().any():
                    raise UsageError(f"transformers gives {name} no initial value. Start with --init_from.")
                if name in ours:  # The second of two tied weights is not.
                    keep_own_part(ours[name], value)
            module.to_empty(device="meta", recurse=False)


def _pieces(twin: nn.Module) -> Iterator[list[nn.Module]]:
    blocks = [list(block.modules()) for block in listed_modules(twin)]
    inside = {module for block in blocks for module in block}
    yield from blocks
    yield [module for module in twin.modules() if module not in inside]


@torch.no_grad()
def restore(model: LibraryModel) -> None:
    """Tied weights, and the buffers that follow from the config and are in no checkpoint, such as RoPE's."""
    model.inner.tie_weights()
    twin = meta_model(model.shape.config)
    for path, module in twin.named_modules():
        if names := [name for name, _ in module.named_buffers(recurse=False)]:
            for name in names:
                setattr(module, name, torch.zeros_like(module.get_buffer(name), device="cpu"))
            twin._init_weights(module)
            for name in names:
                model.inner.get_submodule(path).get_buffer(name).copy_(module.get_buffer(name))


def load(model: LibraryModel, files: list[Path]) -> None:
    """A collective. Only rank 0 reads the files, since the library loads a model whole."""
    stored = _read(files[0].parent) if world().rank == 0 else {}
    for name, target in model.inner.state_dict().items():
        value = torch.empty(target.shape, dtype=target.dtype, device=world().device)
        if stored:
            value.copy_(stored[name])
        dist.broadcast(value, 0)
        keep_own_part(target, value)


def _read(folder: Path) -> dict[str, torch.Tensor]:
    library().logging.disable_progress_bar()
    try:
        loaded, report = library().AutoModelForCausalLM.from_pretrained(
            folder, dtype="auto", use_safetensors=True, output_loading_info=True, trust_remote_code=False
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"the weights in {folder} do not load: {' '.join(str(error).split())}") from None
    if report["missing_keys"]:
        raise UsageError(f"the weights in {folder} have no {some(sorted(report['missing_keys']))}")
    return dict(loaded.state_dict())


def save(model: LibraryModel, folder: Path, dtype: torch.dtype) -> None:
    """A collective. Rank 0 holds the whole model in host memory, in `dtype`."""
    writes = world().rank == 0
    gathered: dict[int, torch.Tensor] = {}
    state: dict[str, Any] = {}
    for name, part in model.inner.state_dict(keep_vars=True).items():
        tensor = whole(part)
        if writes:  # By identity, so that tied weights stay tied.
            kind = dtype if tensor.is_floating_point() else tensor.dtype
            state[name] = gathered.setdefault(id(part), tensor.to("cpu", kind))
    if writes:
        library().logging.disable_progress_bar()
        with watchdog().busy(), tempfile.TemporaryDirectory(dir=folder) as draft:
            meta_model(model.shape.config).save_pretrained(draft, state_dict=state)
            for path in Path(draft).glob("model*"):
                path.rename(folder / path.name)
