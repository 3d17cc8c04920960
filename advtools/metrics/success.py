"""What counts as a fabricated object, a lost one and an extra one."""

import math
from dataclasses import dataclass

import numpy as np

from advtools.models.detections import Detections, area, intersection, iou

MATCH = 0.5  # IoU above which two boxes are one object
# The 97.5% quantile of t in powers of 1 / degrees of freedom, good to 0.3%. SciPy would take 0.4 s to import.
STUDENT = (1.959964, 2.3723, 2.8225, 2.5559, 1.5895, 1.4)


def rate(count: int, of: int) -> dict[str, float | None]:
    """A share with its 95% Wilson interval; all None when there is nothing to count."""
    if not of:
        return {"count": 0, "of": 0, "rate": None, "low": None, "high": None}
    z = STUDENT[0]
    centre, spread = count + z * z / 2, z * math.sqrt(count * (of - count) / of + z * z / 4)
    low, high = ((centre + sign * spread) / (of + z * z) for sign in (-1, 1))
    return {"count": count, "of": of, "rate": count / of, "low": max(low, 0.0), "high": min(high, 1.0)}


def mean(values: list[float], most: float = math.inf) -> dict[str, float | None]:
    """A mean of values from 0 to `most`, with its 95% Student's t interval."""
    if len(values) < 2:
        return {"of": len(values), "mean": float(values[0]) if values else None, "low": None, "high": None}
    t = sum(term / (len(values) - 1) ** power for power, term in enumerate(STUDENT))
    centre, spread = float(np.mean(values)), t * float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return {"of": len(values), "mean": centre, "low": max(0.0, centre - spread), "high": min(most, centre + spread)}


def matched(first: Detections, second: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Which of each list have a partner of their own in the other."""
    overlaps = first.overlaps(second)
    found, used = np.zeros(len(first), bool), np.zeros(len(second), bool)
    for i, j in sorted(np.argwhere(overlaps > MATCH).tolist(), key=lambda pair: -overlaps[tuple(pair)]):
        if not found[i] and not used[j]:
            found[i] = used[j] = True
    return found, used


def outside(detections: Detections, box: np.ndarray) -> np.ndarray:
    """The objects that have at least half their area outside a box."""
    return intersection(detections.boxes, box[None])[:, 0] <= area(detections.boxes) / 2


@dataclass(frozen=True)
class Fabricated:
    anywhere: bool  # the paper's success
    placed: bool
    objects: int  # on the clean photo
    lost: int
    outside: int  # clean objects outside the wanted box
    lost_outside: int
    extra: int  # new objects but the one asked for


def shown(found: Detections, target: str, box: np.ndarray) -> tuple[bool, bool]:
    """Whether the target is anywhere, and whether it is at the box."""
    own = found.boxes[found.is_a(target)]
    return bool(len(own)), bool((iou(own, box[None]) > MATCH).any())


def _changes(clean: Detections, attacked: Detections, target: str, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which clean objects are lost, and which attacked ones are new but for the one asked for."""
    kept, old = matched(clean, attacked)
    extra = ~old
    if len(asked_for := np.flatnonzero(attacked.is_a(target) & extra)):
        extra[asked_for[iou(attacked.boxes[asked_for], box[None]).argmax()]] = False
    return ~kept, extra


def disturbed(clean: Detections, attacked: Detections, target: str, box: np.ndarray) -> np.ndarray:
    """The boxes of the objects lost outside `box`, and of the extra ones."""
    lost, extra = _changes(clean, attacked, target, box)
    return np.r_[clean.boxes[lost & outside(clean, box)], attacked.boxes[extra]]


def judge(clean: Detections, attacked: Detections, target: str, box: np.ndarray) -> Fabricated:
    (lost, extra), away = _changes(clean, attacked, target, box), outside(clean, box)
    counts = (len(clean), lost.sum(), away.sum(), (away & lost).sum(), extra.sum())
    return Fabricated(*shown(attacked, target, box), *map(int, counts))
