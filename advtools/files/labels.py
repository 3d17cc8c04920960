"""Ground truth from COCO JSON, BDD100K JSON or YOLO text, found by photo name."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import yaml
from pycocotools import mask as rle

from advtools import names
from advtools.errors import InputError, reason
from advtools.files.disk import digest, read_lines, read_text
from advtools.files.images import Shape
from advtools.models.detections import CROWD, Detections, Mask, in_pixels

BDD_SHAPE = (720, 1280)
_CLASS_LISTS = ("classes.txt", "obj.names", "labels.txt")


@dataclass(frozen=True)
class _Object:
    label: str
    box: np.ndarray
    outline: Any = None  # COCO polygons or run-length code
    crowd: bool = False

    def __post_init__(self) -> None:
        if not np.isfinite(self.box).all():
            raise ValueError(f"the box of a {self.label} is {self.box.tolist()}")


@dataclass(frozen=True)
class _Photo:
    shape: Shape | None  # None: boxes and outlines are in fractions
    objects: Callable[[], list[_Object]]


def _key(name: str) -> tuple[str, ...]:
    path = PurePosixPath(name.replace("\\", "/").casefold())
    return (*path.parts[:-1], path.stem)


class Labels:
    def __init__(self, source: Path | str, classes: Sequence[str] = names.COCO) -> None:
        """`classes` gives meaning to the numbers in YOLO text that has no list of names beside it."""
        self.path = Path(source)
        if not self.path.exists():
            raise InputError(f"no such file or folder: {source}")
        try:
            photos = _json(self.path) if self.path.suffix.lower() == ".json" else _yolo(self.path, classes)
        except (KeyError, TypeError, ValueError, IndexError, AttributeError, yaml.YAMLError) as error:
            raise InputError(f"{source} is not COCO JSON, BDD100K JSON or YOLO text labels: {reason(error)}") from error
        self.by_stem: dict[str, list[tuple[tuple[str, ...], _Photo]]] = defaultdict(list)
        for name, photo in photos.items():
            self.by_stem[_key(name)[-1]].append((_key(name), photo))
        # YOLO's tools write no file for a photo without objects.
        self.absent_is_empty = self.path.suffix.lower() != ".json"

    def _find(self, name: str) -> _Photo | None:
        key = _key(name)
        shared = [
            (
                next(
                    (i for i, (a, b) in enumerate(zip(key[::-1], other[::-1])) if a != b),
                    min(len(key), len(other)) + (key == other),
                ),
                photo,
            )
            for other, photo in self.by_stem.get(key[-1], [])
        ]
        best = [photo for depth, photo in shared if depth == max(depth for depth, _ in shared)]
        if len(best) > 1:
            raise InputError(
                f"{self.path} has {len(best)} entries that could be {name}; give the photos' common folder"
            )
        return best[0] if best else None

    def require_any(self, photo_names: Sequence[str]) -> None:
        if not any(self._find(name) for name in photo_names):
            raise InputError(f"{self.path} has labels for none of the photos, such as {photo_names[0]}")

    def of(self, name: str, shape: Shape, masks: str | None = None) -> Detections | None:
        """A photo's objects, or None if it is not labelled. The class `masks`, or with `*` all, get masks."""
        if (photo := self._find(name)) is None:
            return Detections() if self.absent_is_empty else None
        if photo.shape not in (None, shape):
            raise InputError(
                f"{self.path} labels {name} as {photo.shape[1]}x{photo.shape[0]}, but upright it is "
                f"{shape[1]}x{shape[0]}: it was resized, or labelled without its EXIF rotation"
            )
        objects, scale = photo.objects(), in_pixels([1] * 4, shape) if photo.shape is None else np.ones(4)
        wanted = [
            own.outline is not None and masks is not None and masks in ("*", names.canonical(own.label))
            for own in objects
        ]
        codes = [_mask(own.outline, shape, scale[:2]) if want else None for own, want in zip(objects, wanted)]
        return _detections(objects, scale, codes if any(wanted) else [])

    def all(self) -> list[tuple[Shape, Detections]]:
        """Every labelled photo's boxes. YOLO text does not give a photo's size, so it is taken as 640 x 480."""
        photos = [photo for entries in self.by_stem.values() for _, photo in entries]
        scales = (np.ones(4) if photo.shape else in_pixels([1] * 4, (480, 640)) for photo in photos)
        return [
            (photo.shape or (480, 640), _detections(photo.objects(), scale, [])) for photo, scale in zip(photos, scales)
        ]

    def sha256(self) -> str:
        return digest([found.to_json() for _, found in self.all()])


def _detections(objects: list[_Object], scale: np.ndarray, masks: list[Mask | None]) -> Detections:
    scores = np.array([CROWD if own.crowd else 1.0 for own in objects])
    return Detections(
        np.reshape([own.box for own in objects], (-1, 4)) * scale, scores, [own.label for own in objects], masks
    )


def _mask(outline: Any, shape: Shape, scale: np.ndarray) -> Mask | None:
    if isinstance(outline, list):
        polygons = [(np.reshape(points, (-1, 2)) * scale).ravel().tolist() for points in outline if len(points) >= 6]
        if not polygons:
            return None
        outline = rle.merge(rle.frPyObjects(polygons, *shape))
    elif isinstance(outline["counts"], list):
        outline = rle.frPyObjects(outline, *shape)
    counts = outline["counts"]
    return {"size": list(shape), "counts": counts.decode() if isinstance(counts, bytes) else counts}


def _json(path: Path) -> dict[str, _Photo]:
    data = json.loads(read_text(path))
    if isinstance(data, list) or "frames" in data:
        frames = data if isinstance(data, list) else data["frames"]
        return {frame["name"]: _Photo(_size(frame.get("size")) or BDD_SHAPE, _bdd(frame).copy) for frame in frames}
    classes, objects = {kind["id"]: kind["name"].strip() for kind in data["categories"]}, defaultdict(list)
    for note in data["annotations"]:
        x, y, width, height = map(float, note["bbox"])
        box = np.array([x, y, x + width, y + height])
        objects[note["image_id"]].append(
            _Object(classes[note["category_id"]], box, note.get("segmentation") or None, bool(note.get("iscrowd")))
        )
    return {
        image["file_name"]: _Photo((int(image["height"]), int(image["width"])), objects[image["id"]].copy)
        for image in data["images"]
    }


def _size(size: dict[str, int] | None) -> Shape | None:
    return (size["height"], size["width"]) if size else None


def _bdd(frame: dict[str, Any]) -> list[_Object]:
    objects = []
    for note in frame.get("labels") or []:
        if box := note.get("box2d"):
            crowd = any(key.lower() == "crowd" and value for key, value in (note.get("attributes") or {}).items())
            objects.append(
                _Object(note["category"], np.array([box[key] for key in ("x1", "y1", "x2", "y2")], float), None, crowd)
            )
    return objects


def _yolo_names(folder: Path) -> list[str] | None:
    """From a class list or data set YAML in the labels' folder or the two above it."""
    for place in (folder, *folder.absolute().parents[:2]):
        for path in sorted(place.iterdir()):
            if path.name.lower() in _CLASS_LISTS:
                return [line for _, line in read_lines(path)]
            if path.name.lower() in ("data.yaml", "data.yml", "dataset.yaml") and (
                listed := yaml.safe_load(read_text(path)).get("names")
            ):
                return [str(listed[i]) for i in range(len(listed))]
    return None


def _yolo(source: Path, fallback: Sequence[str]) -> dict[str, _Photo]:
    folder = source.parent if source.is_file() else source / "labels" if (source / "labels").is_dir() else source
    classes = _yolo_names(folder) or fallback
    files = (
        [source] if source.is_file() else sorted(path for path in folder.rglob("*") if path.suffix.lower() == ".txt")
    )
    files = [path for path in files if path.name.lower() not in _CLASS_LISTS and not path.name.startswith(".")]
    if not files:
        raise InputError(f"{source} holds no YOLO label files (*.txt)")
    return {path.relative_to(folder).as_posix(): _Photo(None, partial(_yolo_rows, path, classes)) for path in files}


def _yolo_rows(path: Path, classes: Sequence[str]) -> list[_Object]:
    objects = []
    for number, line in read_lines(path):
        try:
            kind, *rest = map(float, line.split())
            points = np.reshape(rest[:4] if len(rest) == 5 else rest, (-1, 2))  # a fifth number is a confidence
            if len(points) < 2 or not ((points > -0.5) & (points < 1.5)).all():
                raise ValueError
        except ValueError as error:
            raise InputError(
                f"{path}, line {number}: expected a class number, then a box or polygon in fractions of the image"
            ) from error
        if kind not in range(len(classes)):
            raise InputError(
                f"{path}, line {number}: class {kind:g} has no name; list the names in classes.txt beside it"
            )
        if len(points) == 2:
            objects.append(_Object(classes[int(kind)], np.r_[points[0] - points[1] / 2, points[0] + points[1] / 2]))
        else:
            objects.append(_Object(classes[int(kind)], np.r_[points.min(0), points.max(0)], [points.ravel().tolist()]))
    return objects


def numbering(model_names: Sequence[str]) -> Sequence[str]:
    """The classes that YOLO text made for a model counts through: COCO's 80 also for models that number them to 91."""
    known = names.real(model_names)
    return names.COCO if len(model_names) in (91, 92) and all(names.find(name, known) for name in names.COCO) else known
