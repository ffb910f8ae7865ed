"""What each owner does with its pieces. Steps on that worker wait meanwhile."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from gradwire import rpc
from gradwire._torch import saved
from gradwire.checkpoint import _files
from gradwire.checkpoint._entries import Codec, Entries, ModuleCodec, TensorCodec, codecs
from gradwire.checkpoint._files import CheckpointError, Manifest
from gradwire.checkpoint._pieces import Piece
from gradwire.optim import DistributedOptimizer
from gradwire.optim._local import copy_to_cpu

Updates = list[tuple[Codec, Entries]]


class Staged(NamedTuple):
    entries: list[str]
    problems: list[str]
    # A reference, unless the owner is the caller.
    updates: Updates | rpc.RRef[Updates]


def write(path: Path, pieces: list[Piece]) -> _files.File:
    all_codecs = list(codecs(pieces))
    with saved.updating([]):
        entries = [entry for codec in all_codecs for entry in codec.entries().items()]
        return _files.write(path, dict(entries), [name for name, _ in entries])


def gather(pieces: list[Piece]) -> list[tuple[str, Any]]:
    for piece in pieces:
        if not all(isinstance(each, ModuleCodec | TensorCodec) for each in codecs([piece])):
            raise TypeError(f"{piece.name or 'the model'!r} is neither a module nor a tensor")
    all_codecs = list(codecs(pieces))
    with saved.updating([]):
        return [entry for codec in all_codecs for entry in copy_to_cpu(codec.entries()).items()]


def stage(manifest: Manifest, pieces: list[Piece], is_remote: bool) -> Staged:
    """Reads and checks what the pieces need, and changes nothing."""
    all_codecs = list(codecs(pieces))
    with saved.updating([]):
        present = [codec.entries() for codec in all_codecs]
    names = [name for entries in present for name in entries]
    file_of = manifest.entries()

    problems = []
    found: Entries = {}
    for file in dict.fromkeys(file_of[name] for name in names if name in file_of):
        try:
            contents = manifest.load(file)
        except CheckpointError as error:
            problems.append(str(error))
            continue
        if isinstance(contents, dict) and list(contents) == manifest.files[file]["entries"]:
            found.update(contents)
        else:
            problems.append(f"{_files.MANIFEST} is damaged: it misstates the entries of {file}")

    updates = []
    for codec, entries in zip(all_codecs, present, strict=True):
        for name, entry in entries.items():
            if name not in file_of:
                problems.append(f"{name!r} is not in the checkpoint")
            elif name in found and (problem := codec.compare(found[name], entry)):
                problems.append(f"{name!r} {problem}")
        updates.append((codec, {name: found[name] for name in entries if name in found}))
    return Staged(names, problems, rpc.RRef(updates) if is_remote else updates)


def commit(updates: Updates | rpc.RRef[Updates]) -> None:
    if isinstance(updates, rpc.RRef):
        updates = updates.local_value()
    with saved.updating([weight for codec, _ in updates for weight in codec.weights()]):
        for codec, entries in updates:
            codec.restore(entries)


def finish(pieces: list[Piece]) -> None:
    """Once all shares are restored, has each distributed optimizer show their options."""
    for piece in pieces:
        if isinstance(optimizer := piece.value(), DistributedOptimizer):
            optimizer._adopt_options()
