"""Exceptions on their way to another worker."""

import contextlib
import copy
import pickle
import traceback
from collections.abc import Callable


def _bare(
    kind: type[Exception], args: tuple[object, ...], attributes: dict[str, object]
) -> Exception:
    """Makes an exception without its constructor, which need not take its own `args`."""
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


class _Bare:
    def __init__(self, *parts: object) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Callable[..., Exception], tuple[object, ...]]:
        return _bare, self._parts


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__


class Raised:
    """The result of a function that raised. It holds no frame, so it keeps nothing alive."""

    def __init__(self, error: BaseException, worker: str) -> None:
        self.text = _text(error)
        self.note = f"Raised on worker {worker!r}:\n{''.join(traceback.format_exception(error))}"
        # Each is tried in turn where it arrives. A `SystemExit` must not end the caller.
        self.pickles: list[bytes] = []
        if isinstance(error, Exception):
            kind = type(error)
            for form in error, _Bare(kind, error.args, vars(error)), _Bare(kind, (self.text,), {}):
                with contextlib.suppress(Exception):
                    self.pickles.append(pickle.dumps(form))
        self.summary = f"{type(error).__qualname__}: {self.text}"

    def exception(self) -> Exception:
        """A new exception of the same type, with the remote traceback as its note."""
        error: Exception = RuntimeError(self.summary)
        for pickled in self.pickles:
            with contextlib.suppress(Exception):
                error = pickle.loads(pickled)
                if _text(error) == self.text:
                    break
        # Those of earlier workers are in the traceback.
        error.__notes__ = [self.note.rstrip()]
        return error


def twin(error: Exception) -> Exception:
    """A like exception with no traceback."""
    with contextlib.suppress(Exception):
        if _text(copied := copy.copy(error)) == _text(error):
            return copied
    return _bare(type(error), error.args, vars(error))
