"""Saving and loading a model that is split over workers.

::

    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    done = checkpoint.load("run", parts) if checkpoint.exists("run") else 0
    for epoch in range(done + 1, 11):
        ...
        checkpoint.save("run", parts, epoch)

A *part* is a module, a `RemoteModule`, a tensor, an optimizer (distributed or not), anything else
with `state_dict` and `load_state_dict`, an `RRef` to any of these, or a dict or list of parts.
Modules may have `RemoteModule`s as children. Local parts need no group.

Format, version 1
-----------------
A directory holds one checkpoint::

    gradwire-checkpoint.json         the manifest; renaming it into place completes a save
    gradwire-checkpoint.lock         empty; a save locks it, and loads share it
    save-000007-1f2e3d4c/state.pt    the user's state
    save-000007-1f2e3d4c/part-0.pt   one for each owner: a dict from the names of entries to values

Each `.pt` file is written by `torch.save`, and opens with `torch.load(weights_only=True)`.
The manifest is `{"version": 1, "folder": NAME, "files": {NAME: FILE}}`, where a `FILE` is
`{"size": BYTES, "sha256": HEX, "entries": [NAME]}`. It does not say who wrote what.

A part's name is its keys and indices joined by dots, and gives these entries:

- A tensor: `NAME`, the tensor.
- A module: `NAME.KEY` for each key that its `state_dict` would have if all of it were local.
- An optimizer: `NAME.N` for its Nth parameter, a dict of the optimizer's `"class"` by name, the
  parameter's `"shape"`, the index and the options of its group as `"group"` and `"options"`, its
  `"state"`, and as `"common"` what the optimizer's `state_dict` has for no parameter in particular.
- Anything else: `NAME`, a dict of its `"class"` by name, and its `state_dict` as `"state"`.
"""

from __future__ import annotations

import contextlib
import copy
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from gradwire.checkpoint import _files, _owner
from gradwire.checkpoint._files import CheckpointError, Manifest
from gradwire.checkpoint._pieces import by_owner, split
from gradwire.optim._calls import call_all

__all__ = ["CheckpointError", "exists", "load", "save", "state_dict"]

_TIMEOUT = 600.0
_PROBLEMS_SHOWN = 10


def save(
    directory: str | os.PathLike[str],
    parts: Mapping[str, Any],
    state: Any = None,
    *,
    timeout: float = _TIMEOUT,
) -> None:
    """Replaces the checkpoint in `directory`. If that fails or is cut short, the old one is whole.

    Each owner writes what it owns, at the same absolute path. `state` is returned by `load`, and
    may hold tensors, numbers, strings, and lists, tuples and dicts of them. `timeout` is the
    seconds allowed for each owner's work, and for other saves and loads to end; 0 is no limit.
    """
    root = _files.locate(directory)
    owned = by_owner(split(_checked(parts), timeout))
    _files.make_directory(root)
    with _files.locked(root, timeout, exclusive=True):
        folder = _files.new_folder(root)
        everyone = [(owner, (folder,)) for owner in dict.fromkeys([None, *owned])]
        try:
            files = {_files.STATE: _files.write(folder / _files.STATE, state, entries=[])}
            paths = [folder / f"part-{index}.pt" for index in range(len(owned))]
            calls = [(o, (path, owned[o])) for o, path in zip(owned, paths, strict=True)]
            written = call_all(_owner.write, calls, timeout)
            files.update((path.name, file) for path, file in zip(paths, written, strict=True))
            _refuse_repeats([name for file in written for name in file["entries"]])
        except Exception:
            with contextlib.suppress(Exception):
                call_all(_files.discard, everyone, _files.CLEANUP_TIMEOUT)
            raise
        Manifest(folder, files).commit()
        # The save has succeeded, and the next one removes what is left now.
        with contextlib.suppress(Exception):
            call_all(_files.discard_older, everyone, _files.CLEANUP_TIMEOUT)


def load(
    directory: str | os.PathLike[str], parts: Mapping[str, Any], *, timeout: float = _TIMEOUT
) -> Any:
    """Restores `parts` in place, and returns the state that was saved with them.

    Everything is read and checked first: if a file is damaged, or a name, shape or type differs,
    a `CheckpointError` says which, and nothing has changed. Saved parts may be left out.

    Where workers share a file system, parts may be spread otherwise than when they were saved, or
    all be local. Raises `FileNotFoundError` if `directory` holds no checkpoint.
    """
    root = _files.locate(directory)
    owned = by_owner(split(_checked(parts), timeout))
    with _files.locked(root, timeout, exclusive=False):
        manifest = Manifest.read(root)
        state = copy.deepcopy(manifest.load(_files.STATE))
        calls = [(owner, (manifest, each, owner is not None)) for owner, each in owned.items()]
        staged = call_all(_owner.stage, calls, timeout)

        wanted = {name for each in staged for name in each.entries}
        problems = [problem for each in staged for problem in each.problems]
        prefixes = tuple(f"{name}." for name in parts)
        problems += [
            f"{name!r} is in the checkpoint, but not in what is being loaded"
            for name in manifest.entries()
            if name not in wanted and f"{name}.".startswith(prefixes)
        ]
        if problems:
            raise CheckpointError(_report(f"cannot load {root}", problems))

        commits = [(owner, (each.updates,)) for owner, each in zip(owned, staged, strict=True)]
        call_all(_owner.commit, commits, timeout)
    call_all(_owner.finish, [(owner, (pieces,)) for owner, pieces in owned.items()], timeout)
    return state


def exists(directory: str | os.PathLike[str]) -> bool:
    """Whether a save to `directory` has ever been completed."""
    return (_files.locate(directory) / _files.MANIFEST).exists()


def state_dict(model: Any, *, timeout: float = _TIMEOUT) -> dict[str, Any]:
    """Gathers a copy, on the CPU, of the `state_dict` that `model` would have if it were all local.

    `model` is a module or a `RemoteModule`, an `RRef` to one, or a dict or list of those and of
    tensors, whose keys and indices become prefixes.
    """
    calls = [(owner, (pieces,)) for owner, pieces in by_owner(split(model, timeout)).items()]
    entries = [entry for each in call_all(_owner.gather, calls, timeout) for entry in each]
    _refuse_repeats([name for name, _ in entries])
    return dict(entries)


def _checked(parts: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(parts, Mapping) or not all(isinstance(name, str) and name for name in parts):
        raise TypeError('the parts must be a dict from names to parts, such as {"model": model}')
    return parts


def _refuse_repeats(names: list[str]) -> None:
    repeated = [repr(name) for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(_report("different parts give the same names", repeated))


def _report(title: str, problems: list[str]) -> str:
    lines = list(dict.fromkeys(problems))
    if len(lines) > _PROBLEMS_SHOWN:
        lines[_PROBLEMS_SHOWN:] = [f"and {len(lines) - _PROBLEMS_SHOWN} more"]
    return "\n  ".join([f"{title}:", *lines])
