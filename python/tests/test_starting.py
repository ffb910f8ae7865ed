import multiprocessing
import os
import stat
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import echo

from gradwire import rpc

Options = rpc.TensorPipeRpcBackendOptions


def name():
    return rpc.get_worker_info().name


@pytest.mark.parametrize("scheme", ["env", "tcp", "file", "gradwire"])
def test_a_group_starts_and_starts_again_by_each_method(forked, scheme, port, tmp_path):
    place = {"env": "", "file": f"{tmp_path}/store"}.get(scheme, f"127.0.0.1:{port}")

    def worker(rank):
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
        del os.environ["TP_SOCKET_IFNAME" if scheme != "file" else "GLOO_SOCKET_IFNAME"]
        for life in range(5):
            rpc.init_rpc(
                f"w{rank}-{life}", None, rank, 3, Options(init_method=f"{scheme}://{place}")
            )
            assert rpc.rpc_sync((rank + 1) % 3, name) == f"w{(rank + 1) % 3}-{life}"
            rpc.shutdown()

    forked(worker, 3)


def test_the_file_of_a_group_is_gone_before_any_worker_can_start_again(forked, tmp_path):
    def worker(rank):
        for file in (tmp_path / str(number) for number in range(30)):
            rpc.init_rpc(f"w{rank}", None, rank, 3, Options(init_method=f"file://{file}"))
            rpc.shutdown()
            assert not file.exists()

    forked(worker, 3)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_process_group_may_have_the_same_port(forked, port, is_first):
    def worker(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        starts = [lambda: dist.init_process_group("gloo"), lambda: rpc.init_rpc(f"w{rank}")]
        for start in starts if is_first else reversed(starts):
            start()
        dist.all_reduce(total := rpc.rpc_sync(1 - rank, echo, (torch.ones(1),)))
        assert total == 2
        rpc.shutdown()

    forked(worker, 2)


def test_a_dynamic_group_outlives_its_founder_and_a_crash(forked, tmp_path):
    turn = multiprocessing.get_context("fork").Barrier(3)

    def worker(rank):
        def join():
            options = Options(init_method=f"file://{tmp_path}/store")
            rpc.init_rpc(f"w{rank}", rank=rank, rpc_backend_options=options)

        def call(*others):
            assert [rpc.rpc_sync(other, name) for other in others] == [*others]

        steps = [(2, join), (1, join), (2, lambda: call("w1")), (2, rpc.shutdown), (0, join)]
        steps += [
            (1, lambda: call("w0")),
            (1, lambda: rpc._get_current_rpc_agent().worker.abandon("a crash")),
        ]
        steps += [(2, join), (2, lambda: call("w0")), (0, rpc.shutdown), (2, rpc.shutdown)]
        for who, step in steps:
            if who == rank:
                step()
            turn.wait()

    forked(worker, 3)


@pytest.mark.parametrize(("transports", "has_rings"), [(None, True), (["uv"], False)])
def test_the_transports_option_holds_a_worker_to_tcp(group, transports, has_rings):
    def drive():
        rpc.rpc_sync("w1", echo, (1,))
        assert ("memfd:" in Path("/proc/self/maps").read_text()) == has_rings

    group(drive, _transports=transports)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"_transports": ["ibv"]}, "_transports"),
        ({"_channels": ["basic", "pigeon"]}, "_channels"),
        ({"num_worker_threads": 0}, "num_worker_threads"),
        ({"rpc_timeout": -5}, "rpc_timeout"),
        ({"silence_limit": 0}, "silence_limit"),
        ({"devices": ["cuda:99"]}, "devices"),
        ({"device_maps": {"w": {"cuda:99": 0}}}, "device_maps"),
        ({"device_maps": {"nobody": {"cpu": "cuda:0"}}}, "nobody"),
        ({"init_method": "pigeon://loft"}, "pigeon"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(forked, options, named):
    def worker(_):
        with pytest.raises((ValueError, RuntimeError), match=named):
            rpc.init_rpc(
                "w", None, 0, 1, Options(**{"init_method": "gradwire://127.0.0.1:0", **options})
            )
        assert not rpc._is_current_rpc_agent_set()

    forked(worker, 1)


def test_a_key_is_made_and_a_second_host_is_told_what_to_copy(forked, tmp_path, port):
    def worker(rank):
        os.environ["XDG_CONFIG_HOME"] = str(tmp_path / f"host{rank}")
        options = Options(init_method=f"gradwire://127.0.0.1:{port}")
        if rank == 1:
            with pytest.raises(RuntimeError, match=f"Copy {tmp_path}/host1/gradwire/key"):
                rpc.init_rpc("w1", None, 1, 2, options)
            os.environ["GRADWIRE_KEY"] = (tmp_path / "host0/gradwire/key").read_text().strip()
        rpc.init_rpc(f"w{rank}", None, rank, 2, options)
        rpc.shutdown()

    forked(worker, 2)
    assert stat.S_IMODE((tmp_path / "host0/gradwire/key").stat().st_mode) == 0o600
