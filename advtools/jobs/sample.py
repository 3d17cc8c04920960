"""The stage `sample`: seeded, disjoint lists of victims, unseen photos and guides."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from advtools import names
from advtools.errors import InputError
from advtools.files import disk, photos
from advtools.files.labels import Labels, numbering
from advtools.files.photos import Entry
from advtools.models.detections import Detections, area
from advtools.models.locate import locate
from advtools.models.memo import Scorer
from advtools.progress import log, track

SHORTLIST = 40  # labelled photos of a class that the model then looks at
_HEADING = "# Written by advtools sample\n"


def shuffled(entries: Sequence[Entry], seed: int) -> list[Entry]:
    """The readable photos, each once, in an order that depends on the seed and their contents alone."""
    distinct = {entry.info["sha256"]: entry for entry in reversed(entries) if entry.shape}
    return [distinct[key] for key in sorted(distinct, key=lambda key: disk.digest([seed, key]))]


def slug(name: str) -> str:
    """A class name as part of a file name."""
    return "-".join(re.findall(r"[^\W_]+", name.casefold()))[:60]


def write_list(path: Path, entries: Sequence[Entry]) -> Path:
    text = _HEADING + "".join(f"{photo}\n" for photo in photos.paths(entries))
    if path.exists() and not path.read_bytes().startswith(_HEADING.encode()):
        raise InputError(f"{path} exists and was not made by advtools; choose another folder")
    disk.make_folder(path.parent)
    return disk.write_text(path, text)


def _clarity(found: Detections, target: str, entry: Entry) -> float:
    """High for one confident object that is large, but does not fill the photo."""
    own = found.where(
        np.array([names.canonical(label) == names.canonical(target) for label in found.labels], bool)
    ).above(0.25)
    share = area(own.boxes) / np.prod(entry.info["shape"])
    return float(
        (own.scores * np.minimum(share / 0.15, 1) ** 0.25 * np.where(share > 0.8, 0.8, 1)).max(initial=0)
        / max(1, len(own)) ** 0.1
    )


class Seer:
    """What photos show, according to their labels and to a model."""

    def __init__(self, labels: Path | None, scorer: Scorer | None, entries: Sequence[Entry]) -> None:
        self.scorer = scorer
        self.labels = (
            Labels(labels, numbering(self.scorer.predictor.spec.names) if self.scorer else names.COCO)
            if labels
            else None
        )
        if self.labels:
            self.labels.require_any([entry.info["name"] for entry in entries])

    def labelled(self, entry: Entry) -> Detections:
        return (self.labels and entry.shape and self.labels.of(entry.info["name"], entry.shape)) or Detections()

    def detected(self, entry: Entry) -> Detections:
        try:
            return (
                self.scorer.clean(entry.info["sha256"], lambda: entry.load().pixels(), 0.25)
                if self.scorer
                else Detections()
            )
        except photos.UnreadableImage:
            return Detections()

    def has_people(self, entry: Entry) -> bool:
        found = self.labelled(entry) if self.labels else self.detected(entry).above(0.5)
        return names.PERSON in map(names.canonical, found.labels)

    def guides(self, entries: Sequence[Entry], target: str, count: int) -> list[Entry]:
        if self.scorer:
            target = names.require(target, self.scorer.predictor.spec.names, self.scorer.ref.name)
        for look in [self.labelled] * bool(self.labels) + [self.detected] * bool(self.scorer):
            with track(f"looking for a {target}", len(entries)) as advance:
                scores = [(_clarity(look(entry), target, entry), advance(1))[0] for entry in entries]  # type: ignore[func-returns-value]
            entries = [
                entries[i]
                for i in np.argsort(np.negative(scores), kind="stable")[: max(SHORTLIST, count)].tolist()
                if scores[i] > 0
            ]
        if len(entries) < count:
            raise InputError(f"only {len(entries)} of the photos left show a clear {target}; {count} guides are needed")
        return list(entries[:count])


def sample(
    sources: Sequence[Path],
    folder: Path,
    victims: int,
    unseen: int,
    guides: Sequence[str],
    per_class: int,
    people: bool,
    labels: Path | None,
    model: str | None,
    seed: int,
) -> dict[str, Path]:
    if (guides or people) and not (labels or model):
        raise InputError("--guide and --people need --labels or --model, to know what a photo shows")
    left = shuffled(photos.collect(sources), seed)
    seer = Seer(labels, Scorer(locate(model)) if model else None, left)
    lists: dict[str, list[Entry]] = {}
    for target in guides:
        chosen = seer.guides(left, target, per_class)
        lists |= {
            f"guide-{slug(target)}" + (f"-{rank}" if rank > 1 else ""): [entry] for rank, entry in enumerate(chosen, 1)
        }
        left = [entry for entry in left if entry not in chosen]
    wanted = list(islice(filter(seer.has_people, left) if people else left, victims + unseen))
    if len(wanted) < victims + unseen:
        raise InputError(
            f"{victims} victims and {unseen} unseen photos were asked for, but only {len(wanted)} "
            f"photos{' with people' * people} are left"
        )
    lists |= {name: own for name, own in (("victims", wanted[:victims]), ("unseen", wanted[victims:])) if own}
    for name in lists:
        disk.check_output(folder / f"{name}.txt", sources)
    log.info("writing %s in %s", ", ".join(f"{name}.txt" for name in lists), folder)
    return {name: write_list(folder / f"{name}.txt", own) for name, own in lists.items()}
