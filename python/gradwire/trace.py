"""One trace of the whole group's calls and backward passes, for <https://ui.perfetto.dev>.

With `GRADWIRE_TRACE=PATH`, `init_rpc` starts the trace, and rank 0's `shutdown` saves it there.
"""

import logging
import os

from . import _native
from ._torch import agent

__all__ = ["save", "start"]

_log = logging.getLogger("gradwire")
_started_in: int | None = None


def start() -> None:
    """Keeps this process's latest 250,000 spans. Each worker calls it, after any fork."""
    global _started_in
    if _started_in != os.getpid():
        _native.start_trace()
        _started_in = os.getpid()


def save(path: str | os.PathLike[str]) -> None:
    """Takes what every worker has recorded since the last save, and writes it to `path`."""
    if missing := agent.current().worker.save_trace(path):
        _log.warning("the trace lacks the workers %s", missing)
