"""Starting and stopping the worker, also when the interpreter ends or forks."""

import atexit
import ctypes
import functools
import os
import sys
import threading
import traceback
from types import FrameType

from .. import _native
from . import agent, meeting, serving
from .options import TensorPipeRpcBackendOptions

_LEAST_JOIN_SECONDS = 300.0
# For how long the interpreter's exit waits for handlers that are inside torch or a system call.
_EXIT_SECONDS = 3.0


def start(
    name: str, rank: int, size: int | None, options: TensorPipeRpcBackendOptions
) -> agent.Agent:
    agent.WorkerInfo(name, rank)
    options._check()
    with agent.starting:
        if agent.running is not None:
            raise RuntimeError("RPC is already initialized: call `shutdown` first")
        server, timeout = serving.Server(name), max(options.rpc_timeout, _LEAST_JOIN_SECONDS)
        enter = functools.partial(_enter, name, options, server)
        join = meeting.join_elastic if options.elastic else meeting.join
        joined = join(enter, options.init_method, rank, size, timeout)
        started = agent.Agent(joined.worker, options, joined.is_static, joined.store)
        started.withdraw, started.stop_serving = joined.withdraw, server.stop
        agent.device_maps = {to: dict(pairs) for to, pairs in options.device_maps.items() if pairs}
        agent.running, agent.absence = started, ""
    if started.is_static_group:
        members = {info.name for info in started.get_worker_infos()}
        if strangers := sorted(agent.device_maps.keys() - members):
            stop(mistake := f"`device_maps` has invalid target node names: {strangers}")
            raise ValueError(mistake)
    return started


def _enter(
    name: str, options: TensorPipeRpcBackendOptions, server: serving.Server, place: meeting.Place
) -> _native.Worker:
    try:
        return _native.join(name, place, options, server, [*serving.named])
    except _native.RpcError as error:
        if error.kind == "Refused" and "key" in str(error):
            error.args = (f"{error}. {_how_to_share_the_key()}",)
        elif "have the same name" in str(error):
            error.args = (f"a worker's name is not unique: {error}",)
        raise


def _how_to_share_the_key() -> str:
    if "GRADWIRE_KEY" in os.environ:
        return "Set GRADWIRE_KEY to the same text for every worker."
    return (
        f"Copy {_native.key_file()} from rank 0's host to the same place here, or set GRADWIRE_KEY "
        "to the same text for every worker. A Rust worker takes that file with `Key::for_user`."
    )


def stop(why: str) -> None:
    """Stops without waiting for the others. If they are still there, their errors say `why`."""
    stopping, agent.running = agent.running, None
    if stopping is not None:
        agent.absence = "it has been shut down"
        stopping.leave_store()
        stopping.worker.abandon(why)
        stopping.stop_serving()
        _native.collect()


@atexit.register
def _at_exit() -> None:
    """A thread that is still in torch when the interpreter ends would abort the process."""
    agent.is_exiting = True
    _native.begin_exit()
    stop("its program ended without calling `shutdown`")
    loops = [thread for thread in threading.enumerate() if thread.name == serving.LOOP_THREAD]
    if not _have_ended(loops, 0.05):
        for thread, frame in sys._current_frames().items():
            if thread != threading.get_ident() and _is_in_handler(frame):
                exit_ = ctypes.c_ulong(thread), ctypes.py_object(SystemExit)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(*exit_)
        _have_ended(loops, _EXIT_SECONDS)
    _native.collect()


def _have_ended(loops: list[threading.Thread], seconds: float) -> bool:
    for loop in loops:
        loop.join(seconds)
    return _native.wait_for_threads(seconds) and not any(loop.is_alive() for loop in loops)


def _is_in_handler(innermost: FrameType) -> bool:
    """A callback or a sweep on the pool counts too."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    is_async = any(frame.f_code is serving.Server._await.__code__ for frame in frames)
    return is_async or frames[-1].f_globals.get("__package__") == __package__


def _after_fork() -> None:
    _native.after_fork()
    agent.starting = threading.Lock()
    if agent.running is not None:
        # It is never to be dropped: a store's destructor would count this process out.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(agent.running))
        agent.running, agent.absence = (
            None,
            "this process was forked, and its parent has the worker",
        )


os.register_at_fork(after_in_child=_after_fork)
