"""What several tests call on their workers."""

import threading
import time

from gradwire import rpc

gate = threading.Event()


def echo(value):
    return value


def fail():
    raise ValueError("on purpose")


def block():
    """Waits until `open_gate` is called on the same worker."""
    gate.wait()


def open_gate():
    gate.set()


def counts():
    return rpc._get_current_rpc_agent().worker.counts()


def eventually(condition):
    """The group's time limit ends it."""
    while not condition():
        time.sleep(0.01)


def join_elastic(rank, size, url, **options):
    chosen = rpc.TensorPipeRpcBackendOptions(**{"init_method": url, "elastic": True, **options})
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=size, rpc_backend_options=chosen)
