"""Fabrication: our defaults and our paper presets, on the same photos."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from advtools import stages
from bench.common import (
    ASSETS,
    CLASSES,
    DETR,
    FIT,
    VAL,
    YOLO,
    Row,
    outcome,
    pooled,
    scenarios,
    side_effects,
    timed,
    warm_up,
)


def _direct(
    out: Path, model: str, images: Sequence[Path], corrupt: Sequence[str] = (), **options: Any
) -> tuple[list[dict], str]:
    warm_up(out, model)
    files, seconds = [], 0.0
    for target, box, own in scenarios(images):
        files.append(out / f"{target}.h5")
        seconds += timed(stages.attack, own, model=model, target=target, box=box, output=files[-1], **options)
    rows = stages.evaluate(files, corrupt=corrupt)["results"]
    return [row for row in rows if row["corruption"] == (corrupt or ["none"])[0]], f"{seconds / len(images):.3f}"


def eps1(out: Path) -> Iterator[Row]:
    rows, seconds = _direct(out, YOLO, VAL, eps=1)
    yield "direct, eps 1", outcome(rows), seconds


def every_class(out: Path) -> Iterator[Row]:
    """Eight times the tries of `eps1`, which is too few to tell 98% from 99%."""
    rows = []
    for target, box, _ in scenarios(VAL):
        stages.attack(VAL, model=YOLO, target=target, box=box, eps=1, output=out / f"{target}.h5")
        rows += stages.evaluate(out / f"{target}.h5")["results"]
        yield f"direct, eps 1, {target}", f"placed {pooled(rows[-1:], 'placed')}", "-"
    yield "direct, eps 1, every class on every photo", outcome(rows), "-"


def eot(out: Path) -> Iterator[Row]:
    rows, seconds = _direct(out, YOLO, VAL, ["jpeg:75"], eps=8, eot=True)
    yield "direct --eot, eps 8, after real JPEG 75", f"placed {pooled(rows, 'placed')}", seconds


def detr(out: Path) -> Iterator[Row]:
    rows, seconds = _direct(out, DETR, VAL[:64], eps=4)
    yield "direct on DETR-R50, eps 4", outcome(rows), seconds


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
    "eps1": eps1,
    "eps1-all": every_class,
    "tfa": tfa,
    "eot": eot,
    "detr": detr,
    "universal-tfa": partial(universal, method="tfa", eps=16),
    "universal-16": partial(universal, method="direct", eps=16),
    "universal-8": partial(universal, method="direct", eps=8),
}
