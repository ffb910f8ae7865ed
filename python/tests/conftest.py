"""Runs a test's function on a group of workers, each a process forked from this one.

    def test_addition(group):
        def drive():
            assert rpc.rpc_sync("w1", torch.add, (torch.ones(1), 1)) == 2

        group(drive, size=2)

The workers are `w0`, `w1` and so on. `drive` runs on `w0`, and may be a closure. What it calls on
others is pickled by name, so that must be at the top of its module.
"""

import contextlib
import faulthandler
import itertools
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from multiprocessing.connection import wait

os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import pytest

from gradwire import rpc

LIMIT_SECONDS = 240


@pytest.fixture(autouse=True)
def own_key(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
    monkeypatch.delenv("GRADWIRE_KEY", raising=False)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """From python/, a child would import the sources, which lack the extension."""
    monkeypatch.chdir(tmp_path)


def run_forked(body, size, doomed=()):
    """Runs `body(rank)` in `size` processes. Those in `doomed` are ended once the others have."""

    def child(rank):
        # A shell starts a background job with the signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.dump_traceback_later(0.95 * LIMIT_SECONDS, file=sys.__stderr__)
        code = 0
        try:
            body(rank)
        except BaseException:
            print(f"rank {rank}: {traceback.format_exc()}", file=sys.stderr)
            code = 1
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)

    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=child, args=(rank,)) for rank in range(size)]
    awaited = [process for rank, process in enumerate(children) if rank not in doomed]
    deadline = time.monotonic() + LIMIT_SECONDS
    try:
        for process in children:
            process.start()
        while True:
            codes = [process.exitcode for process in awaited]
            running = [it.sentinel for it, code in zip(awaited, codes, strict=True) if code is None]
            if any(codes) or not running or not wait(running, deadline - time.monotonic()):
                break
    finally:
        for process in children:
            if process.is_alive():
                process.kill()
                process.join()
    assert set(codes) == {0}, f"the workers ended with {codes}: see their standard error"


@pytest.fixture
def forked():
    """`run_forked`, for tests that start their workers themselves."""
    return run_forked


@pytest.fixture
def group(tmp_path):
    """`group(drive, size=2, everywhere=False, doomed=(), **options)`.

    With `everywhere`, every worker runs `drive`. The ranks in `doomed` are to be killed or frozen,
    so the others stop without waiting once `drive` has ended. `options` are the workers' own.
    """

    def run(drive, size=2, everywhere=False, doomed=(), **options):
        url = f"file://{tempfile.mkdtemp(dir=tmp_path)}/store"
        driven = multiprocessing.get_context("fork").Event()

        def worker(rank):
            chosen = rpc.TensorPipeRpcBackendOptions(**{"init_method": url, **options})
            rpc.init_rpc(f"w{rank}", rank=rank, world_size=size, rpc_backend_options=chosen)
            if everywhere or rank == 0:
                drive()
            if doomed and rank == 0:
                driven.set()
            while doomed and not driven.is_set():
                time.sleep(0.05)
            rpc.shutdown(graceful=not doomed)

        run_forked(worker, size, doomed)

    return run


@pytest.fixture
def ports():
    """Gives so many on loopback that were free a moment ago, under those the system gives out."""

    def free():
        for candidate in random.sample(range(20_000, 30_000), 100):
            with contextlib.suppress(OSError):
                socket.create_server(("127.0.0.1", candidate)).close()
                yield candidate
        raise AssertionError("no port is free")

    return lambda count: list(itertools.islice(free(), count))


@pytest.fixture
def port(ports):
    return ports(1)[0]


@pytest.fixture
def script(tmp_path):
    """`script(source, *before, **variables)` runs a program, and gives its `CompletedProcess`."""

    def run(source, *before, arguments=(), **variables):
        (path := tmp_path / "program.py").write_text(textwrap.dedent(source))
        command = [sys.executable, *before, path, *arguments]
        return subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | variables,
            timeout=LIMIT_SECONDS,
            capture_output=True,
            text=True,
        )

    return run
