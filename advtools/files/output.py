"""A stage's output: locked against a second run, resumable from closed parts, whole or absent."""

import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock
import numpy as np

from advtools import cluster
from advtools.errors import AdvtoolsError, InputError
from advtools.files import store
from advtools.files.disk import check_output, sweep
from advtools.files.header import Header
from advtools.files.photos import Item
from advtools.progress import log


def parts_folder(path: Path) -> Path:
    return path.with_name(path.name + ".parts")


class Output:
    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.header = path, header
        # Work done under other settings or inputs lies in another folder, and so is never resumed.
        self.folder = parts_folder(path) / header.fingerprint()[:16]

    def up_to_date(self) -> bool:
        """Whether an earlier run has written this very file. If so it is touched, for Make."""
        try:
            with store.read(self.path) as earlier:
                same = earlier.header.fingerprint() == self.header.fingerprint() and earlier.entries is not None
        except InputError:
            same = False
        cluster.barrier()  # no process may replace the file before all have looked
        if same:
            log.info("%s is up to date", self.path)
            self.path.touch()
            self._clear()
        return same

    def parts(self) -> list[Path]:
        return sorted(self.folder.glob("part-*.h5"))

    def done(self) -> set[int]:
        return {index for part in self.parts() for index in store.indices_in(part)}

    def add(self, items: list[Item]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        store.write(self.folder / f"part-{items[0].index:06d}.h5", self.header, items=items)

    def save_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        if cluster.rank() == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
            store.write(self.folder / "state.h5", self.header, arrays)

    def state(self) -> dict[str, np.ndarray] | None:
        if not (self.folder / "state.h5").exists():
            return None
        with store.read(self.folder / "state.h5") as reader:
            return reader.arrays

    def finish(self, arrays: Mapping[str, np.ndarray] | None = None, items: Iterable[Item] | None = None) -> None:
        """Write the file from `items`, or else from the parts."""
        cluster.barrier()
        if cluster.rank() == 0:
            if items is None and set(self.header.indices) - self.done():
                raise AdvtoolsError(f"parts are missing from {self.folder}: every node must see that folder")
            store.write(self.path, self.header, arrays, items or (), self.parts())
            self._clear()
        cluster.barrier()

    def _clear(self) -> None:
        if cluster.rank() == 0:
            for folder in parts_folder(self.path).glob("[0-9a-f]" * 16):
                shutil.rmtree(folder)


def is_stream(output: Path | str | None) -> bool:
    """Whether the file goes to standard output, which then must be no terminal."""
    if output is not None and Path(output) != store.STREAM:
        return False
    if sys.stdout.isatty() or cluster.size() > 1:
        raise InputError("give -o FILE.h5, or pipe this stage into the next")
    return True


@contextmanager
def locked(path: Path) -> Iterator[None]:
    folder = parts_folder(path)
    lock = filelock.FileLock(folder / "lock", timeout=0)
    try:
        folder.mkdir(exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(f"another run is writing {path}") from error
    except PermissionError as error:
        raise InputError(f"no permission to write in {path.parent}") from error
    try:
        sweep(path)
        yield
    finally:
        if [entry.name for entry in folder.iterdir()] == ["lock"]:
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


@contextmanager
def claim(output: Path | str | None, header: Header, inputs: Iterable[Path] = ()) -> Iterator[Output]:
    """The output file, or with None or `-` a scratch file that is sent to standard output once whole."""
    if is_stream(output):
        with tempfile.TemporaryDirectory() as folder:
            yield Output(Path(folder, "stdout.h5"), header)
            with Path(folder, "stdout.h5").open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)
            sys.stdout.flush()
        return
    path = Path(str(output))
    check_output(path, inputs)
    if (
        path.exists()
        and path.suffix.lower() not in (".h5", ".hdf5")
        and path.stat().st_size
        and not store.is_hdf5(path)
    ):
        raise InputError(f"the output {path} exists and is no HDF5 file; choose another name")
    with ExitStack() as stack:
        if cluster.rank() == 0:
            stack.enter_context(locked(path))
        yield Output(path, header)
