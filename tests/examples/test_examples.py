"""The shell examples, the papers' Makefile at its smallest, and real installs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from resident import resident

from advtools.files import images

ROOT = Path(__file__).parents[2]


def run(*command, code=0, **options):
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert ended.returncode == code, ended.stdout[-2000:] + ended.stderr[-2000:]
    return ended.stdout


@pytest.fixture
def inputs(assets):
    return [assets / "models/yolov5n.pt", assets / "data/guides/cat.jpg", "cat", assets / "data/guides/cow.jpg"]


def test_pipe(inputs):
    assert "100.0% (21-100) / 0.0%" in run(ROOT / "examples/pipe.sh", *inputs)


def test_budgets(inputs, tmp_path):
    run(ROOT / "examples/budgets.sh", *inputs, tmp_path)
    assert (tmp_path / "budgets.md").read_text().count("| tfa |") == 3


def test_audit(inputs, tmp_path):
    assert "Easily fooled" in run(ROOT / "examples/audit.sh", inputs[0], inputs[1].parent, tmp_path, "10s", code=3)


def test_slurm(inputs, tmp_path):
    """With a stand-in for sbatch that runs each task at once."""
    (tmp_path / "sbatch").write_text(
        "#!/bin/bash\njob=$(cat)\nfor i in 0 $([[ $* == *array* ]] && echo 1); do SLURM_ARRAY_TASK_ID=$i bash "
        '-c "$job" >&2 || exit; done; echo 1'
    )
    (tmp_path / "sbatch").chmod(0o755)
    (tmp_path / "photos.txt").write_text("\n".join(map(str, images.sample_photos())))
    run(
        ROOT / "examples/slurm.sh",
        inputs[0],
        "cat",
        tmp_path / "photos.txt",
        tmp_path / "out",
        2,
        env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
    )
    assert "2 of 2" in (tmp_path / "out/report.html").read_text()


@pytest.fixture
def forked():
    with resident(os.environ | {"OMP_NUM_THREADS": "1"}) as environment:
        yield environment


def test_every_target_of_the_makefile(assets, tmp_path, forked):
    data = assets / "data"
    variables = {
        "OUT": tmp_path,
        "MODEL": assets / "models/yolov5n.pt",
        "DATA": data / "coco-val/images",
        "LABELS": data / "coco-val/instances.json",
        "CLASSES": "cat",
        "GUIDES": 1,
        "VICTIMS": 1,
        "UNSEEN": 1,
        "STEPS": 1,
        "INVERSION": "--layer 2 --steps 2",
        "BDD": data / "bdd/images",
        "BDD_CLASSES": "car",
        "BDD_CONTEXT": data / "bdd/format-sample.json",
        "SEGMENTER": assets / "models/yolov5n-seg.pt",
        "PEOPLE": 2,
        "FASHION_STEPS": 1,
        "BASELINE_STEPS": 1,
        "HIDERS": "pgd",
        "STYLE_NET": "timm/resnet18.a1_in1k",
    }
    make = ["make", "-j2", "-f", ROOT / "examples/Makefile", *(f"{name}={value}" for name, value in variables.items())]
    run(*make, "all", env=forked)
    assert (len(list(tmp_path.glob("*.md"))), len(list(tmp_path.glob("*.png")))) == (14, 5)
    rows = json.loads((tmp_path / "table7.json").read_text())["results"]
    assert [(row["mode"], row["eps"]) for row in rows] == [("none", 8), ("class", 8), ("spatial", 8), ("dual", 8)]
    assert "advtools " not in run(*make, "all", env=forked)
    again = run(*make, "table1", "METHODS=tfa", "STEPS=2", env=forked)
    assert "advtools attack" in again and "advtools attention" not in again


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_outside_the_checkout_runs_both_pipelines(assets, tmp_path, source):
    """The wheel's environment borrows this one's dependencies; the one from git resolves its own."""
    run(sys.executable, "-m", "venv", tmp_path / "env")
    python, clean = (
        tmp_path / "env/bin/python",
        {key: value for key, value in os.environ.items() if key != "PYTHONPATH"},
    )
    if source == "git":
        run(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}")
    else:
        shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "out", "build", "*.egg-info"))
        run(python, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, tmp_path / "source")
        run(python, "-m", "pip", "install", "--no-deps", *tmp_path.glob("*.whl"))
        (next((tmp_path / "env/lib").glob("*/site-packages")) / "borrowed.pth").write_text(
            str(Path(pytest.__file__).parents[1])
        )
    script = """set -eo pipefail
        advtools attack "$2" --model "$1" --target cat --steps 2 -o cat.h5
        advtools parse-clothes "$2" | advtools select-style - | advtools eot-attack - --model "$1" --steps 1 -o hide.h5
        python -m advtools evaluate cat.h5 hide.h5 --report report.html
        _ADVTOOLS_COMPLETE=complete_bash COMP_WORDS='advtools univ' COMP_CWORD=1 advtools"""
    options = {"cwd": tmp_path / "env", "env": clean | {"PATH": f"{python.parent}:/usr/bin:/bin"}}
    printed = run("bash", "-c", script, "-", assets / "models/yolov5n-seg.pt", images.sample_photos()[1], **options)
    assert "Hiding people" in printed and printed.endswith("universal\n")
    (site,) = (tmp_path / "env/lib").glob("*/site-packages")
    assert (site / "advtools/py.typed").exists() and not (site / "stages").exists()
