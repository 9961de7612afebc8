# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Helpers that start real processes, each under a time limit."""

import contextlib
import http.server
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from seatrial.spec.pins import pins

ROOT = Path(__file__).resolve().parents[1]
CASES = ROOT / "3.test_cases/pytorch"
DDP, FSDP, PIPELINE = CASES / "ddp/ddp.py", CASES / "FSDP/train.py", CASES / "pipeline/pipeline.py"
SEATRIAL = [sys.executable, "-m", "seatrial"]
NOWHERE = "http://localhost:9"
LIMIT = 200
_PORTS = iter(random.Random().sample(range(12000, 29000), 17000))


def run(*words, env=None, code=0, timeout=LIMIT, **options):
    """Returns the finished process. `code=None` accepts any exit code."""
    full_env = {name: str(value) for name, value in (os.environ | (env or {})).items() if value is not None}
    feed = options.pop("input", "")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        list(map(str, words)), env=full_env, text=True, errors="replace", **pipes, **options
    ) as process:
        try:
            out, err = process.communicate(feed, timeout)
        except BaseException:
            kill_tree(process.pid)
            raise
    assert code is None or process.returncode == code, f"exit code {process.returncode}\n{out[-6000:]}\n{err[-6000:]}"
    return subprocess.CompletedProcess(words, process.returncode, out, err)


def seatrial(*words, **options):
    return run(*SEATRIAL, *words, **options)


def pinned_torch(variant):
    return pins().variants[variant].torch["torch"]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_tree(pid):
    with contextlib.suppress(psutil.Error):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)


@contextlib.contextmanager
def background(*words, log, env=None, **options):
    with open(log, "a") as stream:
        process = subprocess.Popen(
            list(map(str, words)),
            stdout=stream,
            stderr=stream,
            stdin=subprocess.DEVNULL,
            env=os.environ | (env or {}),
            **options,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
        process.wait()


def wait_for(condition, what="the condition", seconds=LIMIT, pause=0.05):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)


def free_port():
    """Free on every address, never given twice, and below those that the kernel may hand to others meanwhile."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.socket() as holder:
            holder.bind(("", port))
            return port
    raise AssertionError("no port is left")


def result_of(folder):
    result = json.loads((Path(folder) / "result.json").read_text())
    return result | {"by_name": {check["name"]: check for check in result["checks"]}}


def rows_of(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def losses_of(folder):
    return [row["loss"] for row in rows_of(folder)]


def flip_a_bit(path, position=None, bit=0):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1 << bit
    path.write_bytes(data)


def snapshot_of(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def script(path, text):
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def stand_ins(**bodies):
    """An environment whose PATH starts with shell scripts of these names."""
    for name, body in bodies.items():
        script(f"stand-ins/{name.replace('_', '-')}", f"#!/usr/bin/env bash\n{body}\n")
    return {"PATH": f"{Path('stand-ins').resolve()}:{os.environ['PATH']}"}


@contextlib.contextmanager
def serving(answer):
    """A loopback server. `answer(request)` gives status, body and headers. Yields its URL and the requests seen."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def respond(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append((self.command, self.path))
            status, body, headers = answer(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://localhost:{server.server_port}", seen
        server.shutdown()
