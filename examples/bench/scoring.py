"""Whole processes: `evaluate` against a plain predict loop, and peak memory."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from advtools import stages
from bench.common import FIT, VAL, YOLO, Row, forget, repeated

# The loop that a user would write: decode, letterbox, the fused torch model, NMS.
PLAIN_LOOP = """
import sys
from pathlib import Path
from advtools.files.images import decode
from advtools.models.load import load
from advtools.models.locate import locate
predictor = load(locate(sys.argv[1])).predictor()
for folder in sys.argv[2:]:
    for path in Path(folder).iterdir():
        predictor.detect(decode(path.read_bytes()))
"""


def _process(*arguments: object) -> tuple[float, float]:
    """Seconds and peak megabytes."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    peak = 0
    while child.poll() is None:  # a child's rusage would start from this process's own peak
        status = Path(f"/proc/{child.pid}/status").read_text()
        peak = max([peak, *(int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM"))])
        time.sleep(0.02)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return time.perf_counter() - start, peak / 1024


def scoring(out: Path) -> Iterator[Row]:
    memory = {}
    for count in (100, 1000):
        folder, file = repeated(out / str(count), VAL + FIT, count), out / f"{count}.h5"
        forget()
        options = ("--model", YOLO, "--target", "cat", "--eps", 4, "--steps", 1)
        memory["attack", count] = _process("-m", "advtools", "attack", folder, *options, "-o", file)[1]
        warm, memory["evaluate", count] = _process("-m", "advtools", "evaluate", file)
    yield "evaluate, 1,000 photos, after their attack", f"{warm:.1f} s", "-"
    forget()
    yield (
        "evaluate, 1,000 photos, clean predictions not remembered",
        f"{_process('-m', 'advtools', 'evaluate', file)[0]:.1f} s",
        "-",
    )
    stages.export(file, out / "attacked")
    for what, folders in (("clean", [folder]), ("attacked", [out / "attacked"])):
        yield (
            f"plain torch loop over the 1,000 {what} photos",
            f"{_process('-c', PLAIN_LOOP, YOLO, *folders)[0]:.1f} s",
            "-",
        )
    for stage in ("attack", "evaluate"):
        yield (
            f"peak memory of {stage}, 100 and 1,000 photos",
            f"{memory[stage, 100]:.0f} MB and {memory[stage, 1000]:.0f} MB",
            "-",
        )


def start_up(out: Path) -> Iterator[Row]:
    yield "advtools --help", f"{min(_process('-m', 'advtools', '--help')[0] for _ in range(5)):.2f} s", "-"
    for run in range(2):  # the first may export the model
        forget()
        seconds = _process(
            "-m", "advtools", "attack", VAL[0], "--model", YOLO, "--target", "cat", "--eps", 4, "-o", out / f"{run}.h5"
        )[0]
    yield "attack, one photo, whole process", f"{seconds:.1f} s", "-"
    yield "evaluate, one photo, whole process", f"{_process('-m', 'advtools', 'evaluate', out / '1.h5')[0]:.1f} s", "-"


JOBS = {"scoring": scoring, "start-up": start_up}
