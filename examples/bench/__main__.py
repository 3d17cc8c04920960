"""python -m bench [JOB...]: run the named jobs, or all, and print one Markdown table of every job run so far."""

import json
import os
import platform
import shutil
import sys

import torch

from advtools.report.tables import markdown_table
from advtools.threads import cores
from bench import clothing, fabrication, scoring
from bench.common import OUT

JOBS = fabrication.JOBS | clothing.JOBS | scoring.JOBS

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(JOBS):
        sys.exit(f"no job is called {min(unknown)}; there are: {' '.join(JOBS)}")
    os.environ["ADVTOOLS_CACHE"] = str(OUT / "cache")
    for name in sys.argv[1:] or JOBS:
        shutil.rmtree(OUT / name, ignore_errors=True)  # nothing may be resumed
        (OUT / name).mkdir(parents=True)
        (OUT / f"{name}.json").write_text(json.dumps(list(JOBS[name](OUT / name))))
    rows = [
        row
        for name in JOBS
        if (OUT / f"{name}.json").exists()
        for row in json.loads((OUT / f"{name}.json").read_text())
    ]
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    print(f"{platform.machine()}, {cores()} cores{gpu}\n\n{markdown_table(['Job', 'Result', 'Seconds a photo'], rows)}")
