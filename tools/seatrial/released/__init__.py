# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Keeps the module paths of earlier releases importable. Nothing in the project uses them, so skip this folder."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_TEXT = ("corpus", "hub", "stream", "token_file", "tokenizer")
MOVED = {
    **{f"training.llama.{name}": f"models.{name}" for name in ("loss", "plan", "pretrained")},
    **{f"training.llama.{name}": f"models.llama.{name}" for name in ("model", "stages")},
    **{f"training.llama.{name}": "released.llama" for name in ("parallel", "settings", "weights")},
    **{f"training.text.{name}": f"data.{name}" for name in _TEXT},
    **{f"training.{name}": f"data.{name}" for name in ("mnist", "reach")},
    **{f"training.{name}": f"models.{name}" for name in ("matmul", "parity")},
    "training.llama.session": "released.session",
    "training.llama.trend": "kit.llama.trend",
    "training.mnist_download": "kit.images.source",
    "training.run": "released.run",
    "training.snapshot": "kit.images.snapshot",
    "training.text.data": "data.text",
}
_FORMER_PACKAGES = ("training.llama", "training.text")


class Forwarder:
    """An import hook, asked only for names that no file answers to."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != "seatrial" or inner not in (*MOVED, *_FORMER_PACKAGES):
            return None
        return ModuleSpec(name, self, is_package=inner in _FORMER_PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if new := MOVED.get(module.__name__.partition(".")[2]):
            sys.modules[module.__name__] = importlib.import_module(f"seatrial.{new}")


def forward_old_paths() -> None:
    sys.meta_path.append(Forwarder())
