"""ART's success and time, and ours beside them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, product
from pathlib import Path

import numpy as np

from advtools import stages
from advtools.files import photos
from advtools.jobs.each import batches
from advtools.metrics.success import Fabricated, judge
from advtools.models.detections import in_pixels
from advtools.models.load import load
from advtools.models.locate import locate
from advtools.models.scoring import predictor
from bench.common import CLASSES, FIT, VAL, YOLO, Row, Scenario, outcome, repeated, scenarios, share, timed, warm_up

LIMITS = (None, 9, 10)  # our `--steps`: the default, and limits that place about 95%
BATCH = 4  # the fastest in `art-batches`


class Art:
    """Only ART's `generate` is timed: no decoding, checking or writing, all of which our own times include."""

    def __init__(
        self, eps: int, step_size: float, decay: float | None, marks: Sequence[int], batch: int = BATCH
    ) -> None:
        self.eps, self.step_size, self.decay, self.marks, self.batch = eps, step_size, decay, marks, batch
        self.model, self.scorer, self.count = load(locate(YOLO)), predictor(locate(YOLO)), 0
        self.seconds: dict[int, list[float]] = {steps: [] for steps in marks}  # of each scenario
        self.verdicts: dict[int, list[Fabricated]] = {steps: [] for steps in marks}

    def run(self, scenario: Scenario) -> None:
        from bench import peer

        (target, box, own), setting = scenario, peer.Setting(self.step_size, self.decay)
        self.count += len(own)
        for seconds in self.seconds.values():
            seconds.append(0.0)
        for batch in batches(photos.collect(own), self.batch):
            pixels = [entry.load().pixels() for entry in batch]
            clean, wanted = [self.scorer.detect(photo) for photo in pixels], in_pixels(box, pixels[0].shape)
            iterates = peer.pgd(self.model, pixels, target, box, self.eps, setting, self.marks)
            for steps, (taken, results) in iterates.items():
                self.seconds[steps][-1] += taken
                self.verdicts[steps] += [
                    judge(before, self.scorer.detect(np.ascontiguousarray(result)), target, wanted)
                    for before, result in zip(clean, results)
                    if not before.is_a(target).any()
                ]

    def rows(self) -> Iterator[Row]:
        for steps, own in self.verdicts.items():
            kept = share(sum(v.outside - v.lost_outside for v in own), sum(v.outside for v in own))
            yield (
                f"ART PGD, eps {self.eps}, {steps} steps of {self.step_size:g}, momentum {self.decay}, "
                f"batches of {self.batch}",
                f"placed {share(sum(v.placed for v in own), len(own))}; kept outside the box {kept}; "
                f"extra {np.mean([v.extra for v in own]):.2f} a photo",
                f"{sum(self.seconds[steps]) / self.count:.3f}",
            )

    def to_95(self) -> list[float]:
        """Each scenario's seconds at the fewest steps that place 95%, or else at the most tried.

        94% counts too: the batch size alone moves ART's rate by a photo or two.
        """
        enough = (steps for steps, own in self.verdicts.items() if np.mean([v.placed for v in own]) >= 0.94)
        return self.seconds[min(enough, default=max(self.marks))]


def art(images: Sequence[Path], *rivals: Art) -> Iterator[Row]:
    """The settings take turns, so that a drift in the machine's speed favours none."""
    for scenario, rival in product(scenarios(images), rivals):
        rival.run(scenario)
    return chain.from_iterable(rival.rows() for rival in rivals)


def art_batches(out: Path, images: Sequence[Path], sizes: Sequence[int], steps: int) -> Iterator[Row]:
    """ART by batch size: photos of one shape, in full batches that have been planned for."""
    alike = [entry.path for entry in photos.collect(images) if entry.shape == (480, 640)]
    own = sorted(repeated(out / "photos", alike, max(sizes) * len(CLASSES)).iterdir())
    for size in sizes:
        Art(4, 1.0, 0.8, (1,), size).run((*scenarios(own)[0][:2], own[:size]))
    return art(own, *(Art(4, 1.0, 0.8, (steps,), size) for size in sizes))


def times_faster(theirs: Sequence[float], ours: Sequence[float]) -> str:
    """The ratio of the sums of paired times, with a 95% bootstrap interval over the pairs."""
    drawn = np.random.default_rng(0).choice(np.c_[theirs, ours], (10_000, len(ours))).sum(1)
    low, high = np.percentile(drawn[:, 0] / drawn[:, 1], (2.5, 97.5))
    return f"{sum(theirs) / sum(ours):.1f} ({low:.1f}-{high:.1f}) times faster"


def speed(out: Path) -> Iterator[Row]:
    """A shared machine's speed drifts by the minute, so each class's ART run lies between two of ours."""
    warm_up(out)
    rival, seconds = Art(4, 1.0, 0.8, (12, 13, 14, 15, 16, 20, 26)), defaultdict(list)

    def ours(turn: str, target: str, box: Sequence[float], own: Sequence[Path]) -> None:
        for steps in LIMITS:
            options = {"model": YOLO, "target": target, "box": box, "eps": 4, "steps": steps}
            seconds[steps].append(timed(stages.attack, own, output=out / f"{turn}-{steps}-{target}.h5", **options))

    for scenario in scenarios(VAL):
        ours("before", *scenario)
        rival.run(scenario)
        ours("after", *scenario)
    yield from rival.rows()
    for steps in LIMITS:
        rows = stages.evaluate(sorted(out.glob(f"before-{steps}-*.h5")))["results"]
        taken = np.reshape(seconds[steps], (-1, 2)).mean(1).tolist()
        job = "direct, eps 4" + (f", at most {steps} steps" if steps else "")
        yield job, f"{outcome(rows)}; {times_faster(rival.to_95(), taken)}", f"{sum(taken) / len(VAL):.3f}"
    whole = timed(stages.attack, VAL, model=YOLO, target="dog", eps=4, output=out / "one-run.h5")
    rows = stages.evaluate(out / "one-run.h5")["results"]
    yield "direct, eps 4, all photos in one run", outcome(rows), f"{whole / len(VAL):.3f}"


def art_tuning(out: Path) -> Iterator[Row]:
    grid = product((0.5, 1.0, 2.0), (None, 0.5, 0.8))
    return art(FIT[:16], *(Art(4, size, decay, (5, 10, 15, 20)) for size, decay in grid))


def art_tuning_eps1(out: Path) -> Iterator[Row]:
    grid = product((0.125, 0.25, 0.5), (0.8, 0.95))
    return art(FIT[:16], *(Art(1, size, decay, (40, 80)) for size, decay in grid))


JOBS = {
    "speed": speed,
    "art-eps1": lambda out: art(VAL[:32], *(Art(1, size, 0.8, (40,)) for size in (0.25, 0.5))),
    "art-tuning": art_tuning,
    "art-tuning-eps1": art_tuning_eps1,
    "art-batches": lambda out: art_batches(out, FIT, (1, 2, 4, 8), 4),
}
