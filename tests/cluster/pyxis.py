# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A stand-in for pyxis and enroot, around the real srun: `pyxis.py srun|enroot|task ...`. Neither can be installed.

It behaves as enroot 4.1.2 and pyxis 0.24.0 were seen to. An image is a JSON file with its `env` and its `folders`,
which are the machine's own. The hosts keep their roots in PYXIS_DATA, and one takes PYXIS_SECONDS to come or to go.
"""

import fcntl
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

DATA = Path(os.environ["PYXIS_DATA"], socket.gethostname())
SECONDS = float(os.environ["PYXIS_SECONDS"])


def srun(words):
    first = next(index for index, word in enumerate(words) if not word.startswith("-"))
    ours = dict(word[len("--container-") :].split("=", 1) for word in words[:first] if word.startswith("--container-"))
    theirs = [word for word in words[:first] if not word.startswith("--container-")]
    if ours and not ours["image"].startswith(("/", ".")):
        sys.exit(f"pyxis: failed to import docker image: {ours['image']}")
    task = [sys.executable, __file__, "task", json.dumps(ours)] if ours else []
    os.execv("/usr/bin/srun", ["srun", *theirs, *task, *words[first:]])


def enroot(words):
    if words == ["list"]:
        print(*(path.name for path in DATA.glob("pyxis_*")), sep="\n")
    else:
        time.sleep(SECONDS)
        shutil.rmtree(DATA / words[-1])


def task(words):
    options, env = json.loads(words[0]), os.environ
    signal.signal(signal.SIGUSR1, lambda *_: None)  # The real one is no process of the step.
    name = options.get("name") or f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
    root, image = DATA / f"pyxis_{name}", json.loads(Path(options["image"]).read_text())
    DATA.mkdir(parents=True, exist_ok=True)
    with open(DATA / "unpackings", "a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if not root.exists():
            print(name, file=log, flush=True)
            time.sleep(SECONDS)
            root.mkdir()
    entry = ["unshare", "--mount", "sh", "-ec", _entry(root, image, options), "enter", *words[1:]]
    code = subprocess.call(entry, env=_environment(image["env"], options.get("env", "").split(",")))
    if "name" not in options and env["SLURM_LOCALID"] == "0":
        enroot([root.name])
    sys.exit(code if code >= 0 else 128 - code)


def _entry(root, image, options):
    """The root is read-only, /tmp is the container's own, and it has no srun."""
    system = {f"/{name}": f"/{name}" for name in ("usr", "etc", "bin", "sbin", "lib", "lib64", "dev", "proc", "sys")}
    mounts = dict(reversed(each.split(":")) for each in options.get("mounts", "").split(",") if each)
    lines = [
        ["mount", "-t", "tmpfs", "root", root],
        ["mkdir", f"{root}/tmp"],
        ["mount", "-t", "tmpfs", "tmp", f"{root}/tmp"],
    ]
    for inside, outside in (system | image["folders"] | mounts).items():
        lines += [["mkdir", "-p", f"{root}{inside}"], ["mount", "--rbind", outside, f"{root}{inside}"]]
    lines += [["mount", "--bind", "/dev/null", f"{root}/usr/bin/srun"], ["mount", "-o", "remount,ro", root]]
    last = shlex.join(
        ["exec", shutil.which("chroot") or "/usr/sbin/chroot", str(root), "env", "-C", options.get("workdir", "/")]
    )
    return "\n".join([*(shlex.join(map(str, line)) for line in lines), f'{last} "$@"'])


def _environment(of_image, named):
    """The image's variables win unless they are named. An image of NVIDIA's also sets off enroot's PyTorch hook."""
    job = os.environ
    env = {**job, "PATH": "/usr/bin:/bin", **{name: each for name, each in of_image.items() if name not in named}}
    if "PYTORCH_VERSION" in env:
        env |= {"RANK": job["SLURM_PROCID"], "LOCAL_RANK": job["SLURM_LOCALID"], "WORLD_SIZE": job["SLURM_NTASKS"]}
    return env


if __name__ == "__main__":
    {"srun": srun, "enroot": enroot, "task": task}[sys.argv[1]](sys.argv[2:])
