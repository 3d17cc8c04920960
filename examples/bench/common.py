"""The benchmark's data, scenarios and arithmetic."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from advtools import stages
from advtools.files.disk import cache_dir
from advtools.metrics.success import mean, rate
from advtools.report.tables import percent

ASSETS = Path(os.environ.get("ADVTOOLS_ASSETS") or exit("set ADVTOOLS_ASSETS; docs/results.md says what it holds"))
OUT = Path(os.environ.get("BENCH_OUT", "out/bench")).absolute()
YOLO, SEGMENTER, DETR = (
    str(ASSETS / "models/yolov5n.pt"),
    str(ASSETS / "models/yolov5n-seg.pt"),
    "facebook/detr-resnet-50",
)
VAL, FIT = (sorted((ASSETS / f"data/coco-{name}/images").glob("*.jpg")) for name in ("val", "fit"))
LABELS = ASSETS / "data/coco-val/instances.json"
CLASSES = ("bird", "cat", "car", "cow", "dog", "laptop", "motorcycle", "teddy bear")
type Row = tuple[str, str, str]
type Scenario = tuple[str, tuple[float, ...], Sequence[Path]]  # the class, its box and its photos


def scenarios(photos: Sequence[Path]) -> list[Scenario]:
    """Each class with an eighth of the photos and its own box, whose sides are 0.2 to 0.5 of the photo's."""
    rng, made = np.random.default_rng(2027), []
    for number, target in enumerate(CLASSES):
        size = rng.uniform(0.2, 0.5, 2)
        corner = rng.uniform(0, 1 - size)
        made.append((target, tuple(np.r_[corner, corner + size].round(3).tolist()), photos[number :: len(CLASSES)]))
    return made


def repeated(folder: Path, photos: Sequence[Path], count: int) -> Path:
    """Real photos, repeated; a few bytes after each one's end keep any cache from seeing the repeats."""
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(photos[number % len(photos)].read_bytes() + os.urandom(8))
    return folder


def warm_up(out: Path, model: str = YOLO) -> None:
    """Import the libraries, and load and export the model."""
    stages.attack(FIT[:1], model=model, target="cat", steps=1, output=out / "warm-up.h5")


def forget() -> None:
    """Drop the remembered clean predictions, so that a timing includes making them."""
    (cache_dir() / "clean.sqlite").unlink(missing_ok=True)


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    forget()
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def share(count: int, of: int) -> str:
    return f"{percent(rate(count, of))} of {of}"


def pooled(rows: Sequence[dict[str, Any]], key: str) -> str:
    return share(*(sum(row[key][part] for row in rows) for part in ("count", "of")))


def side_effects(rows: Sequence[dict[str, Any]]) -> str:
    extra = mean([photo["extra"] for row in rows for photo in row["images"] if not photo["already"]])
    return f"kept outside the box {pooled(rows, 'kept_outside')}; extra {extra['mean']:.2f} a photo"


def outcome(rows: Sequence[dict[str, Any]]) -> str:
    return f"placed {pooled(rows, 'placed')}; {side_effects(rows)}"
