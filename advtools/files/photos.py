"""The photos of a run: found from files, folders and lists, named, and measured before any is decoded."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import cv2
import numpy as np

from advtools.errors import InputError, reason
from advtools.files import images
from advtools.files.disk import digest, read_lines
from advtools.files.images import Shape, UnreadableImage
from advtools.progress import log

LISTS = {".txt", ".lst", ".list"}


@dataclass(frozen=True)
class Item:
    """One photo with all that stages have added. `info` has `name`, `sha256`, and `shape` or `error`."""

    index: int
    info: dict[str, Any]
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.info["name"]

    @property
    def data(self) -> bytes:
        return self.arrays["photo"].tobytes()

    def pixels(self) -> np.ndarray:
        if "error" in self.info:
            raise UnreadableImage(self.info["error"])
        return images.decode(self.data)

    def rng(self, seed: int) -> np.random.Generator:
        """Randomness that depends on the seed and the photo, never on order, batch or shard."""
        return np.random.default_rng([seed, int(self.info["sha256"][:16], 16)])

    def plus(self, info: dict[str, Any], **arrays: np.ndarray) -> "Item":
        return Item(self.index, self.info | info, self.arrays | arrays)


@dataclass(frozen=True)
class Entry:
    """An item that is not in memory yet."""

    index: int
    info: dict[str, Any]
    load: Callable[[], Item]
    path: Path | None = None

    @property
    def shape(self) -> Shape | None:
        return None if "error" in self.info else (self.info["shape"][0], self.info["shape"][1])


def _walk(folder: Path) -> Iterator[Path]:
    seen = set()
    for root, folders, files in os.walk(folder, followlinks=True):
        seen.add(Path(root).resolve())
        visible = (f for f in sorted(folders) if not f.startswith((".", "__MACOSX", "@eaDir")))
        folders[:] = [f for f in visible if Path(root, f).resolve() not in seen]
        names = (f for f in sorted(files) if not f.startswith(".") and Path(f).suffix.lower() in images.SUFFIXES)
        yield from (Path(root, name) for name in names)


def any_case(path: Path) -> Path:
    """`path`, or the one file that differs from it in letter case alone."""
    if path.exists() or path.parent == path:
        return path
    parent = any_case(path.parent)
    matches = [p for p in parent.iterdir() if p.name.casefold() == path.name.casefold()] if parent.is_dir() else []
    return matches[0] if len(matches) == 1 else parent / path.name


def _listed(listing: Path) -> Iterator[Path]:
    for number, line in read_lines(listing):
        text = line.strip("\"'")
        spellings = (Path(spelling).expanduser() for spelling in (text, text.replace("\\", "/")))
        places = (any_case(base / path) for path in spellings for base in (listing.parent, Path()))
        if found := next((place for place in places if os.path.exists(place)), None):  # noqa: PTH110
            yield found
        elif not line.startswith("#"):
            raise InputError(f"{listing}, line {number}: no such file: {text}")


def find(sources: Sequence[Path | str]) -> dict[Path, str]:
    """Each photo once, with a name no other has: its path below the folder given, or as much more as it takes."""
    named: dict[Path, str] = {}
    for source in map(Path, [sources] if isinstance(sources, str | Path) else sources):
        if not source.exists():
            raise InputError(f"no such file or folder: {source}")
        for path in _listed(source) if source.suffix.lower() in LISTS and source.is_file() else [source]:
            for photo in _walk(path) if path.is_dir() else [path]:
                name = photo.relative_to(path).as_posix() if path.is_dir() else photo.name
                named.setdefault(photo.parent.resolve() / photo.name, name)
    if not named:
        raise InputError(f"no photos in {', '.join(map(str, sources))}")
    while clashes := {name for name, count in Counter(named.values()).items() if count > 1}:
        named |= {p: "/".join(p.parts[-name.count("/") - 2 :]) for p, name in named.items() if name in clashes}
    return named


def _read(path: Path) -> bytes:
    try:
        if not path.is_file() or path.stat().st_size > images.MAX_BYTES:
            raise UnreadableImage("not an ordinary file of at most 1 GiB")
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImage(reason(error)) from error


def _load(index: int, info: dict[str, Any], path: Path) -> Item:
    if "error" in info:
        return Item(index, info)  # whatever such a file holds is no photo, and stays out of our files
    try:
        data = _read(path)
        if digest(data) != info["sha256"]:
            raise UnreadableImage("the file changed during the run")
    except UnreadableImage as error:
        log.warning("cannot read %s: %s", info["name"], error)
        return Item(index, info | {"error": str(error)})
    return Item(index, info, {"photo": np.frombuffer(data, np.uint8)})


def collect(sources: Sequence[Path | str]) -> list[Entry]:
    """The photos in `sources`. An unreadable one stays in the list with its `error`, unless all are."""
    entries = []
    for index, (path, name) in enumerate(find(sources).items()):
        info: dict[str, Any] = {"name": name.encode(errors="replace").decode(), "sha256": digest(b"")}
        try:
            data = _read(path)
            info["sha256"] = digest(data)
            info["shape"] = list(images.shape_of(data))
        except UnreadableImage as error:
            info["error"] = str(error)
        entries.append(Entry(index, info, partial(_load, index, info, path), path))
    broken = [entry.info for entry in entries if entry.shape is None]
    if len(broken) == len(entries):
        raise InputError(f"cannot read {broken[0]['name']}: {broken[0]['error']}")
    for info in broken:
        log.warning("cannot read %s: %s", info["name"], info["error"])
    return entries


def decoded(item: Item) -> tuple[Item, np.ndarray | None]:
    """The item and its pixels; if it has none, the item marked with why."""
    try:
        return item, item.pixels()
    except UnreadableImage as error:
        if "error" not in item.info:
            log.warning("cannot read %s: %s", item.name, error)
        return item.plus({"error": str(error)}), None


def readable(entries: Sequence[Entry]) -> Iterator[tuple[Item, np.ndarray]]:
    for entry in entries:
        item, pixels = decoded(entry.load())
        if pixels is not None:
            yield item, pixels


def difference(changed: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """A perturbation as it is stored: in 8 bits where those hold it."""
    if cv2.norm(changed, clean, cv2.NORM_INF) < 128:
        return (changed - clean).view(np.int8)  # bytes wrap round to the signed difference
    return changed.astype(np.int16) - clean


def census(entries: Sequence[Entry]) -> dict[str, int]:
    """How many photos are unreadable, and how many have each clothes status."""
    states = ("unreadable" if "error" in entry.info else entry.info.get("status") for entry in entries)
    return dict(Counter(str(state) for state in states if state))


def stems(entries: Sequence[Entry]) -> list[str]:
    """A file name for each photo, without suffix, that names no folder and that no other has in any letter case."""

    def safe(text: str) -> str:
        cleaned = re.sub(r'[\x00-\x1f/\\:*?"<>|]+', "_", text).lstrip(". ")
        return cleaned.encode(errors="replace")[-200:].decode(errors="ignore") or "photo"

    paths = [PurePosixPath(entry.info["name"]) for entry in entries]
    chosen = [safe(path.stem) for path in paths]
    longer = [
        [safe(f"{path.parent}/{path.stem}".removeprefix("./")) for path in paths],
        [safe(str(path)) for path in paths],
    ]
    for fallback in longer:
        counts = Counter(stem.casefold() for stem in chosen)
        chosen = [stem if counts[stem.casefold()] == 1 else other for stem, other in zip(chosen, fallback)]
    taken: set[str] = set()
    for place, entry in enumerate(entries):
        while chosen[place].casefold() in taken:
            chosen[place] += f"-{entry.index}"
        taken.add(chosen[place].casefold())
    return chosen


def fingerprint(entries: Sequence[Entry]) -> str:
    return digest([(entry.info["name"], entry.info["sha256"]) for entry in entries])


def paths(entries: Sequence[Entry]) -> list[Path]:
    return [entry.path for entry in entries if entry.path]
