"""Attacked photos, rebuilt in 8 bits from a file that is not trusted to have kept its own constraint."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from advtools.errors import InputError
from advtools.files import photos
from advtools.files.pattern import Placement
from advtools.files.photos import Entry, Item
from advtools.files.store import Reader

KINDS = ("adversarial", "universal")


@dataclass(frozen=True)
class Pair:
    item: Item
    clean: np.ndarray
    attacked: np.ndarray
    box: np.ndarray | None  # where the object was wanted, in pixels


class Attacked:
    """The photos of an adversarial file; for a universal one, those it was fitted on or the `unseen` ones."""

    def __init__(self, reader: Reader, unseen: Sequence[Entry] = ()) -> None:
        self.reader, self.header = reader, reader.header
        self.settings: dict[str, Any] = reader.header.settings
        self.entries, self.photos, self.also_fitted = reader.entries, "attacked", 0
        self.placement = None
        if reader.header.kind == "universal":
            with reader.guarded():
                self.placement, self.pattern = (
                    Placement.from_json(self.header.results["placement"]),
                    reader.arrays["delta"],
                )
                self.placement.box((480, 640))
            self._check(self.pattern, "the perturbation")
            fitted = {entry.info["sha256"] for entry in self.entries}
            fresh = [entry for entry in unseen if entry.info["sha256"] not in fitted]
            self.photos, self.also_fitted = "unseen" if fresh else "fitted", len(unseen) - len(fresh) if fresh else 0
            self.entries = fresh or list(unseen) or self.entries

    def _check(self, delta: np.ndarray, what: str) -> None:
        if delta.ndim != 3 or delta.shape[2] != 3 or not delta.size or delta.dtype not in (np.int8, np.int16):
            raise InputError(f"{self.reader.label} is damaged: {what} is no array of whole levels [H, W, 3]")
        size, eps = max(-int(delta.min()), int(delta.max())), self.settings["eps"] or 255
        if size > eps:
            raise InputError(f"{self.reader.label} breaks its budget: {what} reaches {size} levels, and eps is {eps}")

    def pair(self, item: Item) -> Pair | Item:
        """The clean and attacked pixels; or, if the photo is unreadable, the item marked with why."""
        item, clean = photos.decoded(item)
        if clean is None:
            return item
        if self.placement:
            return Pair(item, clean, self.placement.apply(clean, self.pattern), self.placement.box(clean.shape[:2]))
        delta = item.arrays["delta"]
        self._check(delta, f"the change to {item.name}")
        if delta.shape != clean.shape or item.arrays.get("mask", clean[..., 0]).shape != clean.shape[:2]:
            raise InputError(f"{self.reader.label} is damaged: the arrays of {item.name} differ in size")
        if self.settings.get("masked") and delta[item.arrays["mask"] == 0].any():
            raise InputError(f"{self.reader.label} breaks its mask: {item.name} changed outside the clothes")
        box = np.multiply(item.info["box"], clean.shape[1::-1] * 2) if self.settings["goal"] == "fabricate" else None
        return Pair(item, clean, cv2.add(clean, delta, dtype=cv2.CV_8U), box)


def unseen_photos(sources: Sequence[Path], readers: Sequence[Reader]) -> list[Entry]:
    if sources and not any(reader.header.kind == "universal" for reader in readers):
        raise InputError("--images goes with a universal file; any other holds a change for its own photos only")
    return photos.collect(sources) if sources else []
