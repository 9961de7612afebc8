# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""H100s that accept every call and compute nothing, so that torch's CUDA code runs. docs/testing.md has the limits."""

import ctypes
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("driver.c")
COUNTERS = ("waits", "launches", "blas_calls", "copies", "collectives", "collective_bytes")
SUPPLY_VALUES = "from tests.null_cuda import values; values.supply()\n"
"""Source for a rank to run first."""
_TORCH = Path(importlib.util.find_spec("torch").origin).parent
_HEADERS = _TORCH.parent / "nvidia/cu13/include"
_REPLACED = re.compile(r"__cuda|cuda[A-Z]|cu[A-Z]|cublas|nccl")
# These need no device, and their answers are read, so the real libraries keep them.
_KEPT = re.compile(r"(cuda|nccl|cublas\w*)Get(ErrorName|ErrorString|Version)|ncclGetLastError|cuFile")
_ARITHMETIC = re.compile(r"cublas(LtMatmul$|Gemm|Dot|[SDCZH](ge|dot|trsm))")


def why_unavailable():
    if not (_HEADERS / "driver_types.h").exists():
        return "the null driver needs pip's CUDA 13 build of torch: use TORCH=cuda and another VENV"
    if not (shutil.which("gcc") and shutil.which("nm")):
        return "the null driver needs gcc and nm"
    return None


def with_null_gpus(count, *, exclusive=False):
    """The environment of a process, and of all that it starts. `exclusive` is the compute mode EXCLUSIVE_PROCESS."""
    cache = _cache()
    library = cache / "libcuda.so.1"
    if not library.exists():
        _build(library)
    env = {
        # Preloaded, its functions win over the real runtime's, cuBLAS's and NCCL's. By its name, it is the driver too.
        "LD_PRELOAD": library,
        "LD_LIBRARY_PATH": ":".join(filter(None, [str(cache), os.environ.get("LD_LIBRARY_PATH")])),
        "TRITON_LIBCUDA_PATH": cache,
        "NULL_CUDA_GPUS": count,
        # Kernels that were tuned by a clock that stands still must stay out of the real caches.
        "TORCHINDUCTOR_CACHE_DIR": cache / "inductor",
        "TRITON_CACHE_DIR": cache / "triton",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": 1,  # cuDNN is not replaced, so attention takes the flash kernels.
    }
    if exclusive:
        env["NULL_CUDA_LOCKS"] = Path.cwd()
    return {name: str(value) for name, value in env.items()}


def counters():
    """Of this process, which runs under the driver."""
    return {name: ctypes.c_long.in_dll(ctypes.CDLL(None), f"null_cuda_{name}").value for name in COUNTERS}


def _cache():
    """One folder for each torch and each version of the driver. Its library is preloaded, so it must be the user's."""
    root = Path(tempfile.gettempdir(), f"seatrial-null-cuda-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    assert root.lstat().st_uid == os.getuid(), f"{root} is another user's. Set TMPDIR."
    sources = b"".join(file.read_bytes() for file in (_TORCH / "version.py", Path(__file__), SOURCE))
    cache = root / hashlib.sha256(bytes(_TORCH) + sources).hexdigest()[:12]
    cache.mkdir(exist_ok=True)
    return cache


def _build(library):
    assert not why_unavailable(), why_unavailable()
    more_headers = _TORCH.parent / "triton/backends/nvidia/include"  # For crt/, which the runtime's wheel lacks.
    gcc = ["gcc", "-O1", "-Wall", "-fPIC"]
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        written, rest, built = (Path(scratch, name) for name in ("written.o", "rest.c", library.name))
        subprocess.run([*gcc, "-isystem", _HEADERS, "-isystem", more_headers, "-c", SOURCE, "-o", written], check=True)
        rest.write_text("\n".join(_stubs(_symbols(["--defined-only"], written))))
        subprocess.run([*gcc, "-shared", f"-Wl,-soname,{library.name}", written, rest, "-ldl", "-o", built], check=True)
        built.rename(library)  # Whole or not at all, also when two tests build at once.


def _stubs(defined):
    """C for each function that torch links to, and for the whole driver, whose functions Triton finds by name."""
    names = _symbols(["--dynamic", "--undefined-only"], *_TORCH.glob("lib/*.so"))
    for name in re.findall(r"\b(cu[A-Z]\w*) ?\(", (_HEADERS / "cuda.h").read_text()):
        names |= {name, f"{name}_v2"}
    yield "int null_cuda_blas(void);"
    for name in sorted(names - defined):
        if _REPLACED.match(name) and not _KEPT.match(name):
            yield f"int {name}(void) {{ return {'null_cuda_blas()' if _ARITHMETIC.match(name) else 0}; }}"


def _symbols(which, *files):
    listing = subprocess.run(["nm", "--just-symbols", *which, *files], check=True, stdout=subprocess.PIPE, text=True)
    return {line.partition("@")[0] for line in listing.stdout.split()}
