"""The examples run as a user would run them."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(directory, *arguments, status=0):
    command = [sys.executable, *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "RANK"}
    with subprocess.Popen(
        command,
        cwd=directory,
        env=environment | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=280)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == status, output
    return output


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=3", *address]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("launcher", [list, torchrun], ids=["alone", "torchrun"])
def test_the_parameter_server_learns(tmp_path, launcher):
    output = run(tmp_path, *launcher(), EXAMPLES / "parameter_server.py")
    assert "trainer1: step 200" in output
    assert "trainer2: step 200" in output
    assert float(re.search(r"accuracy (\S+)", output)[1]) >= 0.9


@pytest.mark.timeout(900)
def test_distilgpt2_stopped_and_resumed_has_the_losses_of_one_process(tmp_path):
    example = [EXAMPLES / "distilgpt2.py", "--length=8", "--batch=1"]
    expected = losses(run(tmp_path, *example, "--local", "--steps=5"))
    first = losses(run(tmp_path, *example, "--checkpoint=run", "--steps=2"))
    second = losses(run(tmp_path, *example, "--checkpoint=run", "--steps=5"))
    assert (list(first), list(second)) == ([1, 2], [3, 4, 5])
    assert first | second == pytest.approx(expected, abs=1e-4)
