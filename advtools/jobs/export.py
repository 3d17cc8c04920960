"""The stage `export`: attacked photos as PNG files, alone or as a labelled data set."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from pycocotools import mask as rle

from advtools import names
from advtools.errors import InputError
from advtools.files import attacked, disk, images, photos, store
from advtools.files.attacked import Attacked, Pair
from advtools.files.labels import Labels, numbering
from advtools.files.photos import Entry
from advtools.models.detections import CROWD, Detections, area, in_fractions, sides
from advtools.progress import log, track
from advtools.report import pictures
from advtools.settings import Format
from advtools.threads import ahead, cores

_MARK = "Written by advtools"


@dataclass
class _DataSet:
    """True labels for the exported photos, under the model's own class numbers."""

    labels: Labels
    classes: list[str]
    images: list[dict[str, Any]] = field(default_factory=list)
    notes: list[dict[str, Any]] = field(default_factory=list)

    def truth(self, entry: Entry, masks: bool) -> Detections:
        if (
            entry.shape is None
            or (found := self.labels.of(entry.info["name"], entry.shape, "*" if masks else None)) is None
        ):
            raise InputError(f"{self.labels.path} has no labels for {entry.info['name']}")
        self.classes += [label for label in dict.fromkeys(found.labels) if names.find(label, self.classes) is None]
        return found

    def number(self, label: str) -> int:
        return self.classes.index(str(names.find(label, self.classes)))

    def yolo(self, entry: Entry) -> str:
        found, lines = self.truth(entry, False), []
        for box, score, label in zip(
            in_fractions(found.boxes, entry.info["shape"]).clip(0, 1), found.scores, found.labels
        ):
            if score != CROWD:
                lines.append(
                    " ".join(
                        [
                            str(self.number(label)),
                            *(f"{v:.6f}" for v in (*(box[:2] + box[2:]) / 2, *sides(box))),
                        ]
                    )
                    + "\n"
                )
        return "".join(lines)

    def add_coco(self, entry: Entry, file: str) -> None:
        found, (height, width) = self.truth(entry, True), entry.info["shape"]
        self.images.append({"id": len(self.images) + 1, "file_name": file, "height": height, "width": width})
        for row, (box, score, label) in enumerate(zip(found.boxes, found.scores, found.labels)):
            mask = found.masks[row] if found.masks else None
            place = {"id": len(self.notes) + 1, "image_id": len(self.images), "category_id": self.number(label) + 1}
            shape = {
                "bbox": [*box[:2], *sides(box)],
                "area": float(rle.area(mask) if mask else area(box)),
                "segmentation": mask or [],
            }
            self.notes.append(place | shape | {"iscrowd": int(score == CROWD)})


def _label_files(data: _DataSet, kind: Format, stems: dict[int, str], entries: Sequence[Entry]) -> dict[str, str]:
    if kind == "yolo":
        files = {f"labels/{stems[entry.index]}.txt": data.yolo(entry) for entry in entries}
        description = {"train": "images", "val": "images", "names": dict(enumerate(data.classes))}
        return files | {"data.yaml": f"# {_MARK}\n{yaml.safe_dump(description, allow_unicode=True)}"}
    for entry in entries:
        data.add_coco(entry, f"{stems[entry.index]}.png")
    categories = [{"id": number, "name": name} for number, name in enumerate(data.classes, 1)]
    return {
        "instances.json": json.dumps(
            {"info": {"description": _MARK}, "images": data.images, "annotations": data.notes, "categories": categories}
        )
    }


def _protect(
    folder: Path, pictures: Sequence[str], texts: dict[str, str], sources: set[str], labels: Path | None
) -> None:
    """Replace only what an earlier export wrote, and never one of this export's own inputs."""
    for name in pictures:
        if (path := folder / name).is_symlink() or (
            path.exists()
            and (not path.is_file() or disk.digest(data := path.read_bytes()) in sources or not images.is_ours(data))
        ):
            raise InputError(f"{path} exists and is an input or was not made by advtools; choose another folder")
    index = folder / next(reversed(texts), "")
    ours = index.is_file() and _MARK.encode() in index.read_bytes()[:80]
    for name, text in texts.items():
        path = folder / name
        is_input = labels is not None and path.resolve().is_relative_to(labels.resolve())
        if path.is_symlink() or (path.exists() and path.read_bytes() != text.encode() and (is_input or not ours)):
            raise InputError(f"{path} exists and is an input or was not made by advtools; choose another folder")


def export(
    source: Path, folder: Path, unseen: Sequence[Path], kind: Format, labels: Path | None, model: str | None
) -> list[Path]:
    if (kind in ("yolo", "coco")) != (labels is not None):
        raise InputError(
            "--format yolo and --format coco need --labels, the photos' true labels; the other formats take none"
        )
    with store.read(source, *attacked.KINDS, *(("clothes", "styled") if kind == "png" else ())) as reader:
        fresh = attacked.unseen_photos(unseen, [reader])
        file = Attacked(reader, fresh) if reader.header.kind in attacked.KINDS else None
        every = fresh or reader.entries
        stems = {entry.index: stem for entry, stem in zip(every, photos.stems(every))}
        entries, prefix = [entry for entry in every if entry.shape], "images/" if labels else ""
        texts = {}
        if labels:
            classes = list(numbering(reader.header.models[0]["spec"]["names"]))
            data = _DataSet(Labels(labels, tuple(classes)), classes)
            data.labels.require_any([entry.info["name"] for entry in entries])
            texts = _label_files(data, kind, stems, entries)
        places = {entry.index: f"{prefix}{stems[entry.index]}.png" for entry in entries}
        _protect(
            folder, list(places.values()), texts, {entry.info["sha256"] for entry in [*every, *reader.entries]}, labels
        )
        draw = _drawer(file, kind, model)

        def write(entry: Entry) -> Path | None:
            item = entry.load()
            pair = file.pair(item) if file else None
            if file and not isinstance(pair, Pair):
                return None
            picture = draw(pair) if isinstance(pair, Pair) else (item.arrays["mask"] > 0) * np.uint8(255)
            disk.make_folder((path := folder / places[entry.index]).parent)
            return disk.write_bytes(path, images.encode_png(picture, item.data if kind != "delta" else None))

        written = []
        with track("exporting", len(entries)) as advance:
            for path in ahead(write, entries, min(cores(), 8), 1):
                written += [path] if path else []
                advance(1)
    for name, text in texts.items():
        disk.make_folder((folder / name).parent)
        disk.write_text(folder / name, text)
    skipped = len(every) - len(written)
    log.info("wrote %d pictures to %s%s", len(written), folder, f"; {skipped} photos cannot be read" if skipped else "")
    return written


def _drawer(file: Attacked | None, kind: Format, model: str | None) -> Callable[[Pair], np.ndarray]:
    if kind == "delta":
        return lambda pair: pictures.amplified(pair.attacked.astype(np.int16) - pair.clean)
    if kind != "compare" or file is None:
        return lambda pair: pair.attacked
    from advtools.models.locate import locate, recall
    from advtools.models.scoring import predictor

    ref = locate(model) if model else recall(file.header.models[0], file.reader.label)
    scorer = predictor(ref)
    target = names.require(file.settings.get("target", names.PERSON), scorer.spec.names, ref.name)

    def compare(pair: Pair) -> np.ndarray:
        both = (pair.clean, pair.attacked)
        return pictures.side_by_side(
            *(pictures.annotated(x, scorer.detect(x, file.settings["conf"], target), target, 720) for x in both)
        )

    return compare
