"""How the workers of a group find each other.

torch's URLs name a store, which the program's process group may be using too. So a worker takes any
free port, and publishes it there.
"""

import concurrent.futures
import contextlib
import ctypes
import fcntl
import ipaddress
import logging
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import _native

_log = logging.getLogger("gradwire")

# `gradwire status` reads this key too.
_ADDRESS = "gradwire/address-of-the-group"
_IS_STATIC = "gradwire/is-static"
_GONE = "gone"
# For how long a member of a dynamic group may refuse connections before it is taken for dead.
_PATIENCE_SECONDS = 3
_SIOCGIFADDR = 0x8915


@dataclass
class Place:
    """A worker's place in its group, as the extension reads it."""

    meeting: object
    rank: int
    size: int | None
    timeout: float
    is_founder: bool | None = None
    listen: str | None = None
    through: list[str] = field(default_factory=list)


@dataclass
class Joined:
    worker: _native.Worker
    is_static: bool
    store: Any = None
    #: To be called before the worker leaves.
    withdraw: Callable[[], None] = field(default=lambda: None)


Start = Callable[[Place], _native.Worker]


def join(start: Start, url: str, rank: int, size: int | None, timeout: float) -> Joined:
    scheme, _, address = url.partition("://")
    is_ours = "GRADWIRE_RANK" in os.environ and "MASTER_ADDR" not in os.environ
    if (scheme, address) == ("gradwire", "") or (scheme == "env" and is_ours):
        return Joined(_join_as_launched(start, rank, size, timeout), True)
    if scheme == "env" and rank == -1 and size is None and "WORLD_SIZE" in os.environ:
        size = -1
    if scheme == "gradwire":
        if rank < 0 or (size or 1) < 1:
            raise ValueError(
                f"{url} needs a `rank`, and a `world_size` unless the group is dynamic"
            )
        if "," in address:
            raise ValueError(f"{url} has several addresses, which is only for `elastic=True`")
        return Joined(start(Place(address, rank, size, timeout)), size is not None)
    store = _Store(url, rank, size, timeout)
    if size is None:
        return _join_dynamic(start, store, timeout)
    meeting = _Static(store)
    worker = start(Place(meeting, store.rank, store.size, timeout, listen=store.listen))
    withdraw = (lambda: store.try_set(_IS_STATIC, "")) if store.rank == 0 else lambda: None
    return Joined(worker, True, store.store, withdraw)


def join_elastic(start: Start, url: str, rank: int, size: int | None, timeout: float) -> Joined:
    """It meets at the address of torch's store and starts none, which would die with rank 0."""
    scheme, _, addresses = url.partition("://")
    variables = os.environ
    if (scheme, addresses) == ("env", ""):
        has_agent = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if rank != -1 and not has_agent and variables.keys() >= {"MASTER_ADDR", "MASTER_PORT"}:
            host = variables["MASTER_ADDR"].strip("[]")
            addresses = f"{f'[{host}]' if ':' in host else host}:{variables['MASTER_PORT']}"
            size = size or int(variables.get("WORLD_SIZE", 0))
    elif scheme not in ("gradwire", "tcp") or "?" in addresses:
        raise ValueError(
            f"`elastic=True` cannot meet at {url}: give `env://` or `gradwire://HOST:PORT`"
        )
    if not addresses:
        return Joined(_join_as_launched(start, rank, size, timeout), False)
    if rank < 0 or size is None or size < 1:
        raise ValueError("an elastic group needs a `rank`, and its founders' `world_size`")
    first, *others = (address.strip() for address in addresses.split(","))
    own = others[rank - 1] if 0 < rank <= len(others) else None
    return Joined(start(Place(first, rank, size, timeout, listen=own, through=others)), False)


def _join_as_launched(start: Start, rank: int, size: int | None, timeout: float) -> _native.Worker:
    worker = start(Place(None, 0, None, timeout))
    launched = worker.info(None)[1], _native.launched_size()
    if rank not in (-1, launched[0]) or size not in (None, launched[1]):
        mistake = "`rank` and `world_size` are {} and {}, but the launcher's are {} and {}"
        worker.abandon(mistake := mistake.format(rank, size, *launched))
        raise ValueError(mistake)
    return worker


# As in torch, it outlasts `shutdown`: a quicker worker may be at it already for the next group.
_latest: list[Any] = []
# A forked child must never drop one, since the destructor would wait for its parent's thread.
os.register_at_fork(after_in_child=lambda: _leak(_latest[:]))


def _leak(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _rendezvous(url: str, rank: int, size: int, timeout: float) -> tuple[Any, int, int]:
    """torch waits for the others where Ctrl-C does not reach, so another thread does it."""
    outcome: concurrent.futures.Future[tuple[Any, int, int]] = concurrent.futures.Future()

    def connect() -> None:
        try:
            stores = dist.rendezvous(url, rank, size, timeout=timedelta(seconds=timeout))
            outcome.set_result(next(stores))
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=connect, name="gradwire-rendezvous", daemon=True)
    thread.start()
    thread.join()  # It holds the store until it has ended.
    return outcome.result()


class _Store:
    def __init__(self, url: str, rank: int, size: int | None, timeout: float) -> None:
        if size is None:
            # torch leaves a size of -1 out of the URL, where its handlers need it.
            own = f"&rank={rank}" if rank != -1 else ""
            url, rank, size = f"{url}{'&' if '?' in url else '?'}world_size=-1{own}", -1, -1
        self.store, self.rank, self.size = _rendezvous(url, rank, size, timeout)
        self.host = _own_address(self.store)
        self.listen = f"tcp://{self.host}:0"
        _latest[:] = [self.store] if isinstance(self.store, dist.TCPStore) else []

    def get(self, key: str) -> str | None:
        return self.store.get(key).decode() or None if self.store.check([key]) else None

    def try_set(self, key: str, value: str) -> None:
        # The store may have ended with its rank 0.
        with contextlib.suppress(RuntimeError):
            self.store.set(key, value)


def _own_address(store: Any) -> str:
    """Where to listen: as TensorPipe does, but on the way to a store that is on the network."""
    if interface := os.environ.get("TP_SOCKET_IFNAME"):
        try:
            with socket.socket(type=socket.SOCK_DGRAM) as probe:
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        except OSError as error:
            raise ValueError(
                f"TP_SOCKET_IFNAME is {interface!r}, which has no IPv4 address: {error}"
            ) from None
        return socket.inet_ntoa(answer[20:24])
    if not isinstance(store, dist.TCPStore):
        try:
            return socket.gethostbyname(socket.gethostname())
        except OSError:
            return "127.0.0.1"
    # IPv4 first, so that `localhost` means the same to all.
    family, _, _, _, address = min(
        socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM)
    )
    if ipaddress.ip_address(address[0]).is_loopback and ":" not in store.host:
        # If it is this machine's name, the core makes it work for the other machines too.
        return str(store.host)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # It only consults the routing table.
        own: str = probe.getsockname()[0]
    return f"[{own}]" if family == socket.AF_INET6 else own


class _Static:
    """The core's `MeetingPoint`. An address that is out of date is tried until it is replaced."""

    def __init__(self, store: _Store) -> None:
        self._store = store

    def host_at(self) -> str:
        return f"{self._store.host}:0"

    def announce(self, address: str) -> None:
        self._store.store.set(_IS_STATIC, "yes")
        self._store.store.set(_ADDRESS, address)

    def locate(self) -> str | None:
        return self._store.get(_ADDRESS)


def _entry(number: int) -> str:
    return f"gradwire/member/{number}"


class _Dynamic(_Static):
    """Newcomers are numbered. Each joins through the oldest member, or else founds the group."""

    def __init__(self, store: _Store, number: int, through: int | None) -> None:
        super().__init__(store)
        self._number, self._through = number, through
        self._first_tried: float | None = None
        self.has_given_up = False

    def announce(self, address: str) -> None:
        self._store.store.set(_entry(self._number), address)
        self._store.store.set(_ADDRESS, address)

    def locate(self) -> str | None:
        assert self._through is not None
        address = self._store.get(_entry(self._through))
        if address is not None:
            self._first_tried = self._first_tried or time.monotonic()
            if address == _GONE or time.monotonic() > self._first_tried + _PATIENCE_SECONDS:
                if address != _GONE:
                    _log.warning("the member at %r does not answer, and is taken for dead", address)
                self.has_given_up = True
                raise LookupError
        return address


def _join_dynamic(start: Start, store: _Store, timeout: float) -> Joined:
    if store.get(_IS_STATIC):
        raise RuntimeError(
            "RPC group mixes statically and dynamically initialized members which is not "
            "supported. Give `world_size` to all of them, or to none."
        )
    number = store.store.add("gradwire/members", 1)

    def withdraw() -> None:
        store.try_set(_entry(number), _GONE)

    earlier = (it for it in range(1, number) if store.get(_entry(it)) != _GONE)
    try:
        while True:
            meeting = _Dynamic(store, number, through := next(earlier, None))
            place = Place(meeting, store.rank, None, timeout, through is None, store.listen)
            try:
                return Joined(start(place), False, store.store, withdraw)
            except _native.RpcError as error:
                # One that died while it was joining never says where it is.
                if through is not None and error.kind == "Timeout":
                    store.try_set(_entry(through), _GONE)
                if not meeting.has_given_up:
                    raise
    except BaseException:
        withdraw()
        raise
