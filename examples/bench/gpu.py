"""Runs that are long enough to fill a GPU's batches."""

from collections.abc import Iterator
from pathlib import Path

from advtools import stages
from bench.common import CLASSES, VAL, YOLO, Row, outcome, pooled, repeated, scenarios, timed, warm_up
from bench.fabrication import attention_file
from bench.race import art_batches

RUN = 1000  # photos


def throughput(out: Path) -> Iterator[Row]:
    """Each class and its box, on as many photos as TFA's experiment has."""
    warm_up(out)
    folder, files, seconds = repeated(out / "photos", VAL, RUN), [out / f"{target}.h5" for target in CLASSES], []
    for (target, box, _), file in zip(scenarios(VAL), files):
        seconds.append(timed(stages.attack, folder, model=YOLO, target=target, box=box, eps=4, output=file))
    job = f"direct, eps 4, {len(files)} runs of {RUN} photos"
    yield job, f"seconds by run {' '.join(f'{own:.1f}' for own in seconds)}", f"{sum(seconds) / len(files) / RUN:.4f}"
    rows = stages.evaluate(files)["results"]
    yield job, outcome(rows), "-"


def eight_thousand(out: Path) -> Iterator[Row]:
    """TFA's experiment: eight classes on 1,000 photos. The time includes the guides."""
    folder, files = repeated(out / "photos", VAL, RUN), [out / f"{target}.h5" for target in CLASSES]
    seconds = timed(
        lambda: [stages.attack(folder, attention_file(out, own), output=file) for own, file in zip(CLASSES, files)]
    )
    job = "tfa, eps 16, 8,000 attacks"
    yield job, f"{seconds:.0f} s in all", f"{seconds / 8000:.4f}"
    rows = stages.evaluate(files)["results"]
    yield job, f"anywhere {pooled(rows, 'success')}; placed {pooled(rows, 'placed')}", "-"


JOBS = {
    "throughput": throughput,
    "art-batched": lambda out: art_batches(out, VAL, (2, 4, 8), 13),
    "8000": eight_thousand,
}
