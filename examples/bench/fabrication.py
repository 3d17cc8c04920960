"""Fabrication: our defaults, our paper presets and ART, on the same photos."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from advtools import stages
from advtools.files import photos
from advtools.jobs.each import batches
from advtools.metrics.success import judge
from advtools.models.detections import in_pixels
from advtools.models.load import load
from advtools.models.locate import locate
from advtools.models.scoring import predictor
from bench.common import ASSETS, CLASSES, DETR, FIT, VAL, YOLO, Row, pooled, scenarios, share, side_effects, timed


def _direct(
    out: Path, model: str, images: Sequence[Path], corrupt: Sequence[str] = (), **options: Any
) -> tuple[list[dict], str]:
    stages.attack(FIT[:1], model=model, target="cat", steps=1, output=out / "warm-up.h5")
    files, seconds = [], 0.0
    for target, box, own in scenarios(images):
        files.append(out / f"{target}.h5")
        seconds += timed(stages.attack, own, model=model, target=target, box=box, output=files[-1], **options)
    rows = stages.evaluate(files, corrupt=corrupt)["results"]
    return [row for row in rows if row["corruption"] == (corrupt or ["none"])[0]], f"{seconds / len(images):.3f}"


def art(images: Sequence[Path], eps: int, step_size: float, decay: float | None, marks: Sequence[int]) -> Iterator[Row]:
    """Only ART's `generate` is timed: no decoding, checking or writing, all of which our own times include."""
    from bench import peer

    model, scorer = load(locate(YOLO)), predictor(locate(YOLO))
    seconds, verdicts = defaultdict(float), defaultdict(list)
    for target, box, own in scenarios(images):
        for batch in batches(photos.collect(own), 8):
            pixels = [entry.load().pixels() for entry in batch]
            clean = [scorer.detect(photo) for photo in pixels]
            for steps, (taken, results) in peer.pgd(
                model, pixels, target, box, eps, peer.Setting(step_size, decay), marks
            ).items():
                seconds[steps] += taken
                for before, result in zip(clean, results):
                    if not before.is_a(target).any():
                        verdicts[steps].append(
                            judge(
                                before,
                                scorer.detect(np.ascontiguousarray(result)),
                                target,
                                in_pixels(box, result.shape),
                            )
                        )
    for steps, own in verdicts.items():
        kept = share(sum(v.outside - v.lost_outside for v in own), sum(v.outside for v in own))
        result = (
            f"placed {share(sum(v.placed for v in own), len(own))}; kept outside the box {kept}; extra "
            f"{np.mean([v.extra for v in own]):.2f} a photo"
        )
        yield (
            f"ART PGD, eps {eps}, {steps} steps of {step_size:g}, momentum {decay}",
            result,
            f"{seconds[steps] / len(images):.3f}",
        )


def direct(out: Path, eps: int, steps: int | None = None) -> Iterator[Row]:
    rows, seconds = _direct(out, YOLO, VAL, eps=eps, steps=steps)
    job = f"direct, eps {eps}" + (f", at most {steps} steps" if steps else "")
    yield job, f"placed {pooled(rows, 'placed')}; {side_effects(rows)}", seconds


def speed(out: Path) -> Iterator[Row]:
    """ART's runs lie between two of ours, since a machine's speed drifts."""
    for name in ("before", "after"):
        for steps in (None, 10, 12):
            (folder := out / f"{name}-{steps}").mkdir()
            yield from direct(folder, 4, steps)
        if name == "before":
            yield from art(VAL, 4, 1.0, 0.8, (10, 11, 12, 13, 14))
    seconds = timed(stages.attack, VAL, model=YOLO, target="dog", eps=4, output=out / "one-run.h5")
    rows = stages.evaluate(out / "one-run.h5")["results"]
    yield (
        "direct, eps 4, all photos in one run",
        f"placed {pooled(rows, 'placed')}; {side_effects(rows)}",
        f"{seconds / len(VAL):.3f}",
    )


def art_tuning(out: Path) -> Iterator[Row]:
    for size in (0.5, 1.0, 2.0):
        for decay in (None, 0.5, 0.8):
            yield from art(FIT[:16], 4, size, decay, (5, 10, 15, 20))


def eot(out: Path) -> Iterator[Row]:
    rows, seconds = _direct(out, YOLO, VAL, ["jpeg:75"], eps=8, eot=True)
    yield "direct --eot, eps 8, after real JPEG 75", f"placed {pooled(rows, 'placed')}", seconds


def detr(out: Path) -> Iterator[Row]:
    rows, seconds = _direct(out, DETR, VAL[:16], eps=4)
    yield "direct on DETR-R50, eps 4", f"placed {pooled(rows, 'placed')}; {side_effects(rows)}", seconds


def attention_file(out: Path, target: str) -> Path:
    stages.extract_features(ASSETS / f"data/guides/{target.replace(' ', '-')}.jpg", YOLO, output=out / "features.h5")
    stages.attention(out / "features.h5", target, output=out / f"{target}-attention.h5")
    return out / f"{target}-attention.h5"


def _by_class(rows: Sequence[dict]) -> str:
    return "by class " + " ".join(f"{100 * row['success']['rate']:.0f}" for row in rows)


def tfa(out: Path) -> Iterator[Row]:
    guides = [attention_file(out, target) for target in CLASSES]
    stages.attack(FIT[:1], guides[0], steps=1, output=out / "warm-up.h5")
    # The slow settings take every n-th photo, each class other ones.
    for eps, preset, n in ((16, "tuned", 1), (16, "paper", 32), (4, "tuned", 4)):
        files, own = (
            [out / f"{eps}-{preset}-{target}.h5" for target in CLASSES],
            [VAL[i % n :: n] for i in range(len(CLASSES))],
        )
        seconds = sum(
            timed(stages.attack, *run, eps=eps, preset=preset, output=file) for file, *run in zip(files, own, guides)
        )
        rows = stages.evaluate(files)["results"]
        result = (
            f"anywhere {pooled(rows, 'success')}; placed {pooled(rows, 'placed')}; {side_effects(rows)}; "
            f"{_by_class(rows)}"
        )
        yield f"tfa, {preset}, eps {eps}", result, f"{seconds / sum(map(len, own)):.3f}"


def universal(out: Path, method: str, eps: int) -> Iterator[Row]:
    files, seconds = [out / f"{target}.h5" for target in CLASSES], 0.0
    for target, file in zip(CLASSES, files):
        source: dict[str, Any] = (
            {"attention": attention_file(out, target)} if method == "tfa" else {"model": YOLO, "target": target}
        )
        seconds += timed(stages.universal, FIT, eps=eps, output=file, **source)
    rows = stages.evaluate(files, images=VAL)["results"]
    result = (
        f"anywhere {pooled(rows, 'success')}; placed {pooled(rows, 'placed')}; {side_effects(rows)}; {_by_class(rows)}"
    )
    yield f"universal {method}, eps {eps}, unseen photos", result, f"{seconds / len(files):.0f} in all"


JOBS = {
    "speed": speed,
    "eps1": partial(direct, eps=1),
    "art-eps1": lambda out: art(VAL[:32], 1, 0.25, 0.8, (20, 40)),
    "tfa": tfa,
    "eot": eot,
    "detr": detr,
    "universal-tfa": partial(universal, method="tfa", eps=16),
    "universal-16": partial(universal, method="direct", eps=16),
    "universal-8": partial(universal, method="direct", eps=8),
    "art-tuning": art_tuning,
}
