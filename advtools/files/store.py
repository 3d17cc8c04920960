"""Stage files: the HDF5 layout of docs/files.md, read and written."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from isal import isal_zlib

from advtools.cluster import parse_shard
from advtools.errors import InputError, reason
from advtools.files import guard
from advtools.files.disk import Patient, atomic, digest, file_digest
from advtools.files.header import Header
from advtools.files.photos import Entry, Item
from advtools.provenance import history

VERSION = 1
STREAM = Path("-")


class _Fields(dict):
    """Values from a file, so that a missing one is the file's fault and says so."""

    def __init__(self, values: Mapping[str, Any], owner: str) -> None:
        super().__init__(values)
        self.owner = owner

    def __missing__(self, key: str) -> Any:
        raise InputError(f"{self.owner} is damaged: it lacks '{key}'")

    def __or__(self, other: Any) -> "_Fields":
        return _Fields(dict(self) | other, self.owner)


class Reader:
    """An open, checked stage file. Photos are read one at a time."""

    def __init__(self, file: h5py.File, path: Path, label: str) -> None:
        self.file, self.path, self.label = file, path, label
        with self.guarded():
            if self._attribute("format") != "advtools":
                raise InputError(f"{label} is an HDF5 file, but not one of advtools'")
            if (version := self._attribute("format_version")) != VERSION:
                raise InputError(
                    f"{label} has format version {version}, and this release reads {VERSION}: upgrade advtools"
                )
            guard.check(file)
            self.header = Header(**self._json(file["header"]))

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """For code that takes this file's values apart: whatever goes wrong in it is the file's fault."""
        try:
            yield
        except (
            OSError,
            KeyError,
            ValueError,
            TypeError,
            RuntimeError,
            AttributeError,
            ArithmeticError,
            IndexError,
        ) as error:
            raise InputError(f"{self.label} is damaged or unsafe: {reason(error)}") from error

    def _attribute(self, name: str) -> Any:
        attributes = self.file.attrs
        return attributes[name] if name in attributes and attributes.get_id(name).shape == () else None

    def _json(self, node: h5py.Dataset) -> Any:
        return json.loads(node[()], object_hook=partial(_Fields, owner=self.label))

    def _arrays(self, group: h5py.Group) -> dict[str, np.ndarray]:
        with self.guarded():
            # Listed first: h5py's iterators hold its global lock, for good if an error leaves one unfinished.
            nodes = dict(list(group.items()))
            guard.check_together(nodes.values())
            return _Fields({name: node[()] for name, node in nodes.items() if name != "info"}, self.label)

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays that belong to no one photo."""
        with self.guarded():
            return self._arrays(self.file["arrays"])

    @cached_property
    def entries(self) -> list[Entry]:
        with self.guarded():
            infos = sorted(
                (int(key), key, self._json(group["info"])) for key, group in list(self.file["items"].items())
            )
            if not all(isinstance(info["name"], str) and int(info["sha256"], 16) >= 0 for *_, info in infos):
                raise ValueError("a photo's name or hash is no text")
            if not all("error" in info or (len(info["shape"]) == 2 and min(info["shape"]) > 0) for *_, info in infos):
                raise ValueError("a photo has no size")
        if [index for index, *_ in infos] != list(self.header.indices):
            raise InputError(f"{self.label} is incomplete: it holds {len(infos)} of {len(self.header.indices)} photos")
        return [Entry(index, info, partial(self._item, index, key, info)) for index, key, info in infos]

    def _item(self, index: int, key: str, info: dict[str, Any]) -> Item:
        return Item(index, info, self._arrays(self.file["items"][key]))

    def derived(
        self,
        kind: str,
        settings: dict[str, Any],
        models: list[dict[str, Any]],
        inputs: dict[str, str],
        shard: str | None,
        device: str,
    ) -> Header:
        """The header of a stage that reads this file. A shard's output is the same shard of the next file."""
        source, own = self.header, list(parse_shard(shard))
        if shard and source.shard not in ([0, 1], own):
            raise InputError(f"{self.label} is one shard already; leave out --shard, or merge first")
        inputs, own = inputs | {source.kind: digest(source.identity())}, own if shard else source.shard
        return Header(
            kind,
            settings,
            models,
            inputs,
            source.total,
            own,
            history(source.commands),
            device,
            reads=[file_digest(self.path)],
        )


@contextmanager
def read(source: Path | str, *kinds: str) -> Iterator[Reader]:
    """Open a stage file, or standard input for `-`. With `kinds`, any other kind is refused."""
    path, label = Path(source), str(source)
    with ExitStack() as stack:
        if path == STREAM:
            path, label = Path(stack.enter_context(tempfile.TemporaryDirectory()), "stdin.h5"), "standard input"
            with path.open("wb") as spool:  # HDF5 needs to seek
                if not sys.stdin.isatty():
                    shutil.copyfileobj(sys.stdin.buffer, spool)
            if not path.stat().st_size:
                raise InputError("nothing arrived on standard input: the stage before this one failed or was given -o")
        if not path.is_file():
            raise InputError(f"no such file: {label}")
        try:
            file = stack.enter_context(h5py.File(path, "r", locking=False))
        except OSError as error:
            raise InputError(f"{label} is not a whole HDF5 file: {reason(error)}") from error
        # Each photo is read once, so HDF5's growing cache of their headers would only cost memory.
        cache = file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.min_size = cache.initial_size = cache.max_size = 1 << 18
        file.id.set_mdc_config(cache)
        reader = Reader(file, path, label)
        if kinds and reader.header.kind not in kinds:
            raise InputError(f"{label} is a file of kind '{reader.header.kind}'; this needs {' or '.join(kinds)}")
        yield reader


def _put(group: h5py.Group, arrays: Mapping[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        rows = max(1, min(len(array), (1 << 20) // max(1, array[0].nbytes)))
        chunks = (rows, *array.shape[1:])
        if array.ndim == 1:  # encoded photos do not shrink
            group.create_dataset(name, data=array, chunks=chunks, fletcher32=True)
        elif array.itemsize > 1:
            group.create_dataset(name, data=array, chunks=chunks, fletcher32=True, compression=1, shuffle=True)
        else:  # most perturbations. ISA-L deflates ten times as fast as HDF5's zlib, and its stream has a checksum
            stored = group.create_dataset(name, array.shape, array.dtype, chunks=chunks, compression=1)
            for first in range(0, len(array), rows):
                band = array[first : first + rows].tobytes().ljust(rows * array[0].nbytes, b"\0")
                stored.id.write_direct_chunk((first, *[0] * (array.ndim - 1)), isal_zlib.compress(band, 1))


def _text(value: Any) -> np.bytes_:
    return np.bytes_(json.dumps(value, sort_keys=True))


def write(
    path: Path,
    header: Header,
    arrays: Mapping[str, np.ndarray] | None = None,
    items: Iterable[Item] = (),
    parts: Sequence[Path] = (),
) -> None:
    """Write a whole file. The items of the files in `parts` are copied in as stored, without decompression."""
    with atomic(path) as scratch, Patient(scratch, "w+") as raw, h5py.File(raw, "w") as file:
        file.attrs.update(format="advtools", format_version=VERSION, kind=header.kind)
        file["header"] = _text(vars(header))
        _put(file.create_group("arrays"), arrays or {})
        stored = file.create_group("items")
        for item in items:
            group = stored.create_group(f"{item.index:06d}")
            group["info"] = _text(item.info)
            _put(group, item.arrays)
            raw.check()
        for part in parts:
            with h5py.File(part, "r", locking=False) as source:
                for key in list(source["items"]):
                    if key not in stored:
                        source.copy(source["items"][key], stored, key)
                        raw.check()


def indices_in(path: Path) -> list[int]:
    with read(path) as reader:
        return [int(key) for key in reader.file["items"]]


def is_hdf5(path: Path) -> bool:
    return h5py.is_hdf5(path)
