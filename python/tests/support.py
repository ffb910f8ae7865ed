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
