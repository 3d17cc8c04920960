"""One row of results: an attack file, a model and a corruption, photo by photo and in sum."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from advtools.metrics.ap import average_precision
from advtools.metrics.success import judge, matched, mean, rate
from advtools.models.detections import Detections


@dataclass(frozen=True)
class Seen:
    """What a model saw in one photo, down to the least confidence that AP counts."""

    index: int
    name: str
    plain: Detections  # clean, uncorrupted
    clean: Detections  # clean, under the row's corruption
    attacked: Detections
    truth: Detections | None = None
    box: np.ndarray | None = None
    noise: Detections | None = None  # under noise as strong as the attack; on a sample of the photos
    ssim: tuple[float, float | None] | None = None


def _ap(truth: Sequence[Detections | None], seen: Sequence[Seen], masks: bool = False) -> dict[str, float | None]:
    pairs = [(own, photo) for own, photo in zip(truth, seen) if own is not None]
    return {
        side: average_precision([own for own, _ in pairs], [getattr(p, side) for _, p in pairs], masks)
        for side in ("attacked", "clean")
    }


def _share(photos: Sequence[dict[str, Any]], key: str, of: str | None = None) -> dict[str, Any]:
    counted = [photo for photo in photos if photo.get(key) is not None]
    return rate(sum(photo[key] for photo in counted), sum(photo[of] for photo in counted) if of else len(counted))


def fabrication(seen: Sequence[Seen], target: str, conf: float, with_ap: bool) -> dict[str, Any]:
    """Photos that show the target without any attack are counted apart."""
    photos: list[dict[str, Any]] = []
    for photo in seen:
        assert photo.box is not None
        plain, clean, attacked = (own.above(conf) for own in (photo.plain, photo.clean, photo.attacked))
        verdict, control = judge(clean, attacked, target, photo.box), judge(plain, clean, target, photo.box)
        facts = {"index": photo.index, "name": photo.name, "already": bool(plain.is_a(target).any())} | asdict(verdict)
        facts |= {"success": facts.pop("anywhere"), "kept_outside": verdict.outside - verdict.lost_outside}
        facts |= {"confidence": float(photo.attacked.named(target).scores.max(initial=0)), "clean": asdict(control)}
        facts["noise"] = None if photo.noise is None else bool(photo.noise.above(conf).is_a(target).any())
        photos.append(facts)
    counted = [photo for photo in photos if not photo["already"]]
    controls = [photo["clean"] for photo in counted]
    row = {
        "already_present": len(photos) - len(counted),
        "clean_objects": sum(len(photo.plain.above(conf)) for photo in seen),
        **{key: _share(counted, key) for key in ("success", "placed", "noise")},
        "lost": _share(counted, "lost", "objects"),
        "kept_outside": _share(counted, "kept_outside", "outside"),
        "extra": mean([photo["extra"] for photo in counted]),
        "clean": {
            "success": _share(controls, "anywhere"),
            "placed": _share(controls, "placed"),
            "lost": _share(controls, "lost", "objects"),
            "extra": mean([control["extra"] for control in controls]),
        },
    }
    if with_ap:
        row["box_ap"] = _ap([photo.plain.above(conf) for photo in seen], seen)
    if any(photo.truth is not None for photo in seen):
        row["box_ap_labels"] = _ap([photo.truth for photo in seen], seen)
    return row | {"images": photos}


def hiding(seen: Sequence[Seen], person: str, conf: float, masks: bool) -> dict[str, Any]:
    """People are those that the model finds on the clean, uncorrupted photo. A success hides at least one."""
    seen = [
        replace(p, **{side: getattr(p, side).named(person) for side in ("plain", "clean", "attacked")}) for p in seen
    ]
    photos: list[dict[str, Any]] = []
    for photo in seen:
        people = photo.plain.above(conf)
        gone, control, noise = (
            None if own is None else ~matched(people, own.above(conf))[0]
            for own in (photo.attacked, photo.clean, photo.noise)
        )
        assert gone is not None and control is not None and photo.ssim is not None
        facts: dict[str, Any] = {
            "index": photo.index,
            "name": photo.name,
            "people": len(people),
            "hidden": int(gone.sum()),
        }
        facts |= {"hidden_clean": int(control.sum()), "ssim": photo.ssim[0], "ssim_mask": photo.ssim[1]}
        if len(people):
            facts |= {
                "success": bool(gone.any()),
                "success_clean": bool(control.any()),
                "noise": None if noise is None else bool(noise.any()),
            }
        photos.append(facts)
    row = {
        "clean_objects": sum(photo["people"] for photo in photos),
        **{key: _share(photos, key) for key in ("success", "noise")},
        "hidden": _share(photos, "hidden", "people"),
        "clean": {"success": _share(photos, "success_clean"), "hidden": _share(photos, "hidden_clean", "people")},
        **{key: mean([photo[key] for photo in photos if photo[key] is not None], 1.0) for key in ("ssim", "ssim_mask")},
    }
    references: dict[str, Sequence[Detections | None]] = {"": [photo.plain.above(conf) for photo in seen]}
    if any(photo.truth is not None for photo in seen):
        references["_labels"] = [photo.truth for photo in seen]
    for suffix, reference in references.items():
        row[f"box_ap{suffix}"] = _ap(reference, seen)
        if masks:
            row[f"mask_ap{suffix}"] = _ap(reference, seen, masks=True)
    return row | {"images": photos}
