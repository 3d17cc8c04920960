"""python -m bench [JOB...]: run the named jobs, or all, and print one Markdown table of every job run so far."""

import json
import os
import platform
import shutil
import sys

import torch

from advtools.report.tables import markdown_table
from advtools.threads import cores
from bench import clothing, fabrication, gpu, race, scoring
from bench.common import OUT

USUAL = race.JOBS | fabrication.JOBS | clothing.JOBS | scoring.JOBS
JOBS = USUAL | gpu.JOBS

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(JOBS):
        sys.exit(f"no job is called {min(unknown)}; there are: {' '.join(JOBS)}")
    os.environ["ADVTOOLS_CACHE"] = str(OUT / "cache")
    for name in sys.argv[1:] or (JOBS if torch.cuda.is_available() else USUAL):
        shutil.rmtree(OUT / name, ignore_errors=True)  # nothing may be resumed
        (OUT / name).mkdir(parents=True)
        measured = []
        for row in JOBS[name](OUT / name):
            print(*row, sep=" | ", file=sys.stderr)
            measured.append(row)
        (OUT / f"{name}.json").write_text(json.dumps(measured))
    rows = [
        row
        for name in JOBS
        if (OUT / f"{name}.json").exists()
        for row in json.loads((OUT / f"{name}.json").read_text())
    ]
    card = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    print(
        f"{platform.machine()}, {cores()} cores{card}\n\n{markdown_table(['Job', 'Result', 'Seconds a photo'], rows)}"
    )
