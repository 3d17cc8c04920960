"""Predictions on clean photos, remembered: every attack and every evaluation of a photo needs the same ones."""

import json
import sqlite3
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from advtools.files.disk import cache_dir, digest
from advtools.models import scoring
from advtools.models.detections import Detections
from advtools.models.locate import ModelRef
from advtools.models.predictor import Maps
from advtools.settings import Backend

FLOOR = 0.05  # the least confidence that AP counts, as in YOLACT and torchvision


class Scorer:
    """A model's predictor, with that memory. The memory only saves time, so a busy or broken one is passed over."""

    def __init__(
        self, ref: ModelRef, backend: Backend = "onnx", device: str = "auto", threads: int = 0, maps: bool = False
    ) -> None:
        self.ref, self.predictor = ref, scoring.predictor(ref, backend, device, threads, maps)
        self.key = digest([ref.key, scoring.code_key(), self.predictor.provider])
        self.lock = threading.Lock()
        self.database = sqlite3.connect(
            cache_dir() / "clean.sqlite", timeout=1, isolation_level=None, check_same_thread=False
        )
        self._query("PRAGMA synchronous = OFF")
        self._query("CREATE TABLE IF NOT EXISTS seen (key TEXT PRIMARY KEY, found TEXT)")

    def _query(self, statement: str, *values: str) -> tuple[str] | None:
        with self.lock, suppress(sqlite3.Error):
            return self.database.execute(statement, values).fetchone()
        return None

    def detect(self, pixels: np.ndarray, conf: float, masks: str | None = None) -> Detections:
        return self.predictor.detect(pixels, min(conf, FLOOR), masks)

    def _key(self, identity: object, conf: float, masks: str | None) -> str:
        return digest([self.key, identity, min(conf, FLOOR), masks if self.predictor.spec.masks else None])

    def _recall(self, key: str) -> Detections | None:
        row = self._query("SELECT found FROM seen WHERE key = ?", key)
        return Detections.from_json(json.loads(row[0])) if row else None

    def _remember(self, found: dict[str, Detections]) -> None:
        rows = json.dumps({key: json.dumps(own.to_json()) for key, own in found.items()})
        self._query("INSERT OR IGNORE INTO seen SELECT key, value FROM json_each(?)", rows)

    def clean(
        self, identity: object, pixels: Callable[[], np.ndarray], conf: float, masks: str | None = None
    ) -> Detections:
        """`detect`, for pixels that `identity` determines."""
        if (found := self._recall(key := self._key(identity, conf, masks))) is None:
            self._remember({key: (found := self.detect(pixels(), conf, masks))})
        return found

    def survey(
        self, identities: Sequence[object], photos: Sequence[np.ndarray], conf: float
    ) -> list[tuple[Detections, Maps]]:
        """The predictor's `survey` of clean photos. Maps are too large to remember."""
        keys, known = [self._key(identity, conf, None) for identity in identities], dict[str, tuple[Detections, Maps]]()
        if not self.predictor.maps:
            known = {key: (found, ()) for key in keys if (found := self._recall(key)) is not None}
        if unknown := {key: photo for key, photo in zip(keys, photos) if key not in known}:
            known |= zip(unknown, self.predictor.survey([*unknown.values()], min(conf, FLOOR)))
            self._remember({key: known[key][0] for key in unknown})
        return [known[key] for key in keys]
