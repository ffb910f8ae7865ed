"""A checkpoint's directory: its manifest, its files and its lock."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import pickle
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

import torch

# The version that is written. Every earlier one must stay readable.
VERSION = 1
MANIFEST = "gradwire-checkpoint.json"
LOCK = "gradwire-checkpoint.lock"
STATE = "state.pt"
CLEANUP_TIMEOUT = 30.0

_FOLDER = re.compile(r"save-([0-9]{6,})-[0-9a-f]{8}")
_FILE = re.compile(r"(state|part-[0-9]+)\.pt")


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, is of another kind, or does not fit what it is loaded into."""


class File(TypedDict):
    size: int
    sha256: str
    entries: list[str]


@dataclass(frozen=True)
class Manifest:
    folder: Path
    files: dict[str, File]

    @staticmethod
    def read(root: Path) -> Manifest:
        path = root / MANIFEST
        try:
            contents = json.loads(path.read_bytes())
        except FileNotFoundError:
            advice = f"; did you mean {root.parent}?" if (root.parent / MANIFEST).exists() else ""
            raise FileNotFoundError(f"{root} holds no checkpoint: no {MANIFEST}{advice}") from None
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is damaged: {error}") from None
        match contents:
            case {"version": int(version)} if version > VERSION:
                raise CheckpointError(
                    f"{path} has version {version}, and needs a newer gradwire: "
                    f"this one reads up to version {VERSION}"
                )
            case {"version": 1, "folder": str(folder), "files": dict(files)} if (
                _FOLDER.fullmatch(folder) and STATE in files and all(map(_is_file, files.items()))
            ):
                return Manifest(root / folder, files)
        raise CheckpointError(f"{path} is damaged: a field is missing, or has the wrong form")

    def commit(self) -> None:
        contents = {"version": VERSION, "folder": self.folder.name, "files": self.files}
        draft = self.folder / f"{MANIFEST}.partial"
        with _create(draft) as file:
            file.write(json.dumps(contents, indent=1).encode() + b"\n")
        draft.replace(self.folder.parent / MANIFEST)
        _sync_directory(self.folder.parent)

    def entries(self) -> dict[str, str]:
        """The file of each entry."""
        return {entry: name for name, file in self.files.items() for entry in file["entries"]}

    def load(self, name: str) -> Any:
        """What a file holds, if it is as it was written. Its tensors are mapped from the file."""
        path, written = self.folder / name, self.files[name]
        try:
            found = _describe(path, written["entries"])
        except FileNotFoundError:
            raise CheckpointError(
                f"{path} is missing on {socket.gethostname()}; "
                "without a shared file system, each host can load only what it saved"
            ) from None
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None
        if found["size"] != written["size"]:
            sizes = f"it has {found['size']} bytes, and {written['size']} were written"
            raise CheckpointError(f"{path} is damaged: {sizes}")
        if found["sha256"] != written["sha256"]:
            raise CheckpointError(f"{path} is damaged: its checksum is not the manifest's")
        try:
            return _load(path)
        except pickle.UnpicklingError as error:
            raise CheckpointError(f"{path} holds more than plain data: {_cause(error)}") from None
        except Exception as error:
            raise CheckpointError(f"{path} cannot be read: {error}") from error


def locate(directory: str | os.PathLike[str]) -> Path:
    """The path made absolute, since workers differ in their working directories."""
    root = Path(directory).expanduser().absolute()
    if root.is_file():
        raise NotADirectoryError(f"{root} is a file, and a checkpoint is a directory")
    if not (root / MANIFEST).exists() and (
        (root / "state.cbor").exists() or any(root.glob("checkpoint-*/state.cbor"))
    ):
        raise CheckpointError(
            f"{root} holds checkpoints of gradwire's Rust library, whose format is another: "
            "use a different directory"
        )
    return root


def new_folder(root: Path) -> Path:
    # The random end keeps an owner that is late from an earlier save out of this one.
    serial = max(_serials(root).values(), default=0) + 1
    return root / f"save-{serial:06}-{secrets.token_hex(4)}"


def make_directory(path: Path) -> None:
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(exist_ok=True)
        _sync_directory(path.parent)


def write(path: Path, contents: Any, entries: list[str]) -> File:
    """Writes a file that survives a power cut, and that a load will accept."""
    make_directory(path.parent)
    try:
        with _create(path) as file:
            torch.save(contents, file)
        _load(path)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        what = "the state" if path.name == STATE else "a part's state_dict"
        raise TypeError(
            f"{what} may hold only tensors, numbers, strings and plain containers, "
            f"since loading runs no code: {_cause(error)}"
        ) from None
    return _describe(path, entries)


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def discard_older(folder: Path) -> None:
    """Leaves newer folders, since this may run late, when another save has begun."""
    serials = _serials(folder.parent)
    for other, serial in serials.items():
        if serial < serials[folder]:
            discard(other)


@contextlib.contextmanager
def locked(root: Path, timeout: float, *, exclusive: bool) -> Iterator[None]:
    """Keeps a save from removing what another save or a load uses. Death frees the lock."""
    try:
        descriptor = os.open(
            root / LOCK, os.O_RDWR | os.O_CREAT if exclusive else os.O_RDONLY, 0o666
        )
    except FileNotFoundError:
        descriptor = None  # A copy need not have it.
    if descriptor is None:
        yield
        return
    try:
        _acquire(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH, timeout, root)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child would keep it otherwise.
        os.close(descriptor)


def _acquire(descriptor: int, kind: int, timeout: float, root: Path) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if timeout > 0 and time.monotonic() > deadline:
                raise TimeoutError(f"another save or load held {root} for {timeout} s") from None
            time.sleep(0.02)
            continue
        except OSError as error:
            # Some network file systems have no locks, and saving there matters more.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        return


def _serials(root: Path) -> dict[Path, int]:
    matches = (_FOLDER.fullmatch(name) for name in os.listdir(root))
    return {root / match[0]: int(match[1]) for match in matches if match}


def _is_file(item: tuple[str, Any]) -> bool:
    match item:
        case name, {"size": int(), "sha256": str(), "entries": list(entries)}:
            return bool(_FILE.fullmatch(name)) and all(isinstance(each, str) for each in entries)
    return False


def _describe(path: Path, entries: list[str]) -> File:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return File(size=os.fstat(file.fileno()).st_size, sha256=digest, entries=entries)


def _load(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _cause(error: Exception) -> str:
    """torch's message without its advice, which is to let the file run code."""
    refused = re.search(r"GLOBAL (\S+)", str(error))
    return f"it needs {refused[1]}" if refused else str(error)


@contextlib.contextmanager
def _create(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    _sync_directory(path.parent)


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(descriptor)
