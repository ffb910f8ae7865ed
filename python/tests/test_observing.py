import json
import subprocess
import sys

import torch
from support import block, echo, open_gate

from gradwire import autograd, rpc, trace


def test_status_shows_python_functions_with_the_users_key(group, port):
    def drive():
        rpc.rpc_sync("w1", torch.neg, (torch.ones(1),))
        waiting = rpc.rpc_async("w1", block)
        status = [sys.executable, "-m", "gradwire._command", "status", f"127.0.0.1:{port}"]
        assert "for `support.block` on `w1`" in subprocess.check_output(status, text=True)
        caller = json.loads(subprocess.check_output([*status, "--json"]))["members"][0]
        assert "torch.neg" in [total["function"] for total in caller["traffic"]]
        rpc.rpc_sync("w1", open_gate)
        waiting.wait()

    group(drive, init_method=f"gradwire://127.0.0.1:{port}")


def test_status_finds_a_group_by_its_master_port(group, port):
    def drive():
        status = [sys.executable, "-m", "gradwire._command", "status", f"127.0.0.1:{port}"]
        assert "rank 1 w1" in subprocess.check_output(status, text=True)

    group(drive, init_method=f"tcp://127.0.0.1:{port}")


def spans_of_echo(path):
    events = json.loads(path.read_text())["traceEvents"]
    return {event["pid"] for event in events if "support.echo" in event.get("name", "")}


def test_a_trace_shows_python_functions_on_both_workers(group, tmp_path):
    def drive():
        trace.start()
        rpc.api._wait_all_workers()
        if rpc.get_worker_info().id == 0:
            with autograd.context():
                rpc.rpc_sync("w1", echo, (1,))
            trace.save(tmp_path / "trace.json")

    group(drive, everywhere=True)
    assert len(spans_of_echo(tmp_path / "trace.json")) == 2


def test_a_variable_traces_an_unchanged_program(group, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADWIRE_TRACE", str(tmp_path / "trace.json"))
    group(lambda: rpc.rpc_sync("w1", echo, (1,)))
    assert len(spans_of_echo(tmp_path / "trace.json")) == 2
