"""Writing that leaves a whole file or none, hashing, text input and the cache folder."""

import glob
import hashlib
import io
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from advtools.errors import InputError, reason


def cache_dir(*parts: str) -> Path:
    folder = Path(os.environ.get("ADVTOOLS_CACHE") or platformdirs.user_cache_path("advtools"), *parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(value: Any) -> str:
    """SHA-256 of bytes, or of anything that JSON can hold."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {reason(error)}") from error


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {reason(error)}") from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The numbered lines that hold something other than a `#` comment."""
    lines = enumerate((line.strip() for line in read_text(path).split("\n")), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("# ") and line != "#"]


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before any work, an output that is an input or that cannot be written."""
    if output.is_dir():
        raise InputError(f"the output {output} is a folder; name a file")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"the output {output} is also an input; choose another name")
    make_folder(output.parent)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {reason(error)}") from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the name `path` only if the block ends well."""
    if path.exists() and not path.is_file():  # /dev/stdout or a pipe: a rename would replace the device
        yield path
        return
    path = path.resolve()
    scratch = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


class Patient(io.FileIO):
    """Keeps a failed write from HDF5, which can crash on one, and raises it between HDF5's calls instead."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        left = memoryview(data).cast("B")
        try:
            while left and not self.failure:
                left = left[super().write(left) :]
        except OSError as error:
            self.failure = error
        return memoryview(data).nbytes

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return 0

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def __exit__(self, *error: Any) -> None:
        self.close()
        self.check()


def sweep(path: Path) -> None:
    """Delete the scratch files that killed writers of `path` left. The caller holds its lock."""
    for stale in path.parent.glob(f".{glob.escape(path.name[:50])}.{'[0-9a-f]' * 8}.tmp"):
        stale.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> Path:
    with atomic(path) as scratch:
        scratch.write_bytes(data)
    return path


def write_text(path: Path, text: str) -> Path:
    return write_bytes(path, text.encode(errors="replace"))
