"""The clothes parser and FashionAdv."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from fit_clothes_head import read_ccp

from advtools import stages
from advtools.fashion.head import CLOTHES
from advtools.fashion.parsers import load_parser
from advtools.files import photos
from advtools.jobs.sample import Seer
from advtools.models.load import pick_device
from advtools.models.locate import locate
from advtools.models.memo import Scorer
from bench.common import ASSETS, LABELS, SEGMENTER, VAL, Row, pooled, timed

CORRUPTIONS = [
    "jpeg:80",
    "jpeg:40",
    "jpeg:10",
    *(f"{kind}:{level}" for kind in ("scale", "blur", "colour", "noise") for level in ("easy", "hard")),
]


def parser(out: Path) -> Iterator[Row]:
    parse = load_parser(None, pick_device())
    pairs = [(parse(image)[0], labels == CLOTHES) for image, labels in read_ccp(ASSETS / "data/ccp/test")]
    shared, either = np.array([((found & true).sum(), (found | true).sum()) for found, true in pairs]).T
    yield (
        f"clothes parser, {len(pairs)} CCP test photos",
        f"IoU {shared.sum() / either.sum():.3f}; mean by photo {np.mean(shared / either):.3f}",
        "-",
    )


def _result(row: dict) -> str:
    scores = (
        f"{key} {row[key]['attacked']:.1f} / {row[key]['clean']:.1f}"
        for key in ("mask_ap", "box_ap", "mask_ap_labels", "box_ap_labels")
    )
    return (
        f"{'; '.join(scores)}; hidden {pooled([row], 'hidden')}; SSIM {row['ssim']['mean']:.3f}, in the mask "
        f"{row['ssim_mask']['mean']:.2f}"
    )


def _with_people(labels: Path | None, scorer: Scorer | None) -> list[Path]:
    entries = photos.collect(VAL)
    return photos.paths(list(filter(Seer(labels, scorer, entries).has_people, entries)))


def _styled(out: Path, people: list[Path]) -> tuple[int, float]:
    seconds = timed(stages.parse_clothes, people, output=out / "clothes.h5")
    return len(people), seconds + timed(stages.select_style, out / "clothes.h5", output=out / "styled.h5")


def fashion(out: Path) -> Iterator[Row]:
    count, seconds = _styled(out, _with_people(LABELS, None))
    yield f"parse-clothes and select-style, {count} photos with people", "-", f"{seconds / count:.2f}"
    seconds = timed(stages.eot_attack, out / "styled.h5", SEGMENTER, out / "tuned.h5")
    for row in stages.evaluate(out / "tuned.h5", labels=LABELS, corrupt=CORRUPTIONS, report=out / "report.html")[
        "results"
    ]:
        yield (
            f"fashion, {row['corruption']}",
            _result(row),
            f"{seconds / count:.2f}" if row["corruption"] == "none" else "-",
        )


def fashion_time(out: Path) -> Iterator[Row]:
    """On photos where the model finds someone: the tuned preset takes no step on the others."""
    count, _ = _styled(out, _with_people(None, Scorer(locate(SEGMENTER)))[:8])
    for preset, net in (("tuned", "resnet18"), ("tuned", "resnet50"), ("paper", "resnet18")):
        file, options = out / f"{preset}-{net}.h5", {"preset": preset, "style_net": f"timm/{net}.a1_in1k"}
        stages.eot_attack(out / "styled.h5", SEGMENTER, out / "warm-up.h5", steps=1, **options)  # loads the networks
        seconds = timed(stages.eot_attack, out / "styled.h5", SEGMENTER, file, **options)
        row = stages.evaluate(file, labels=LABELS)["results"][0]
        yield f"fashion, {preset}, {net}, {count} photos", _result(row), f"{seconds / count:.1f}"


JOBS = {"parser": parser, "fashion": fashion, "fashion-time": fashion_time}
