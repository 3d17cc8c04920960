"""The stages `inspect` and `merge`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from advtools.errors import InputError
from advtools.files import photos, store
from advtools.files.output import claim, parts_folder
from advtools.provenance import history


def _unfinished(path: Path) -> dict[str, Any] | None:
    """The newest run that has left parts for this name."""
    parts = sorted(parts_folder(path).glob("*/*.h5"), key=lambda part: part.stat().st_mtime)
    if not parts:
        return None
    with store.read(parts[-1]) as reader:
        if "step" in reader.arrays:
            return vars(reader.header) | {"progress": f"unfinished: at step {reader.arrays['step'][0]}"}
        done = {index for part in parts[-1].parent.glob("part-*.h5") for index in store.indices_in(part)}
        return vars(reader.header) | {"progress": f"unfinished: {len(done)} of {len(reader.header.indices)} photos"}


def inspect(source: Path) -> dict[str, Any]:
    unfinished = None if source == store.STREAM else _unfinished(source)
    if unfinished and not source.exists():
        return unfinished
    with store.read(source) as reader:
        facts = vars(reader.header) | {
            "format_version": store.VERSION,
            "progress": f"complete: {len(reader.entries)} photos",
        }
        facts |= {
            "photos": photos.census(reader.entries),
            "arrays": {name: list(array.shape) for name, array in reader.arrays.items()},
        }
        facts["unreadable"] = [entry.info["name"] for entry in reader.entries if entry.shape is None]
    return facts | ({"newer_run": unfinished["progress"]} if unfinished else {})


def merge(sources: Sequence[Path], output: Path | None) -> None:
    with ExitStack() as stack:
        first, *others = readers = [
            stack.enter_context(store.read(source, "adversarial", "clothes", "styled")) for source in sources
        ]
        for other in others:
            own, wanted = other.header.identity(), first.header.identity()
            if differing := sorted(key for key in own.keys() | wanted.keys() if own.get(key) != wanted.get(key)):
                raise InputError(
                    f"{other.label} and {first.label} come from different runs: they differ in {', '.join(differing)}"
                )
        held = np.bincount(
            [entry.index for reader in readers for entry in reader.entries], minlength=first.header.total
        )
        if (held > 1).any():
            raise InputError(f"the shards overlap: {(held > 1).sum()} photos are in more than one")
        if (held == 0).any():
            count = first.header.shard[1]
            missing = ", ".join(f"{i}/{count}" for i in np.unique(np.flatnonzero(held == 0) % count))
            raise InputError(f"the shards leave a gap: {(held == 0).sum()} photos are missing, from shard {missing}")
        header = replace(
            first.header, shard=[0, 1], reads=[], commands=history(*(reader.header.commands for reader in readers))
        )
        with claim(output, header, sources) as out:
            store.write(out.path, header, first.arrays, parts=[reader.path for reader in readers])
