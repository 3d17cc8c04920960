import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from toys import RED, picture, save

from advtools import stages
from advtools.errors import InputError
from advtools.files.labels import Labels

ATTACK = "attack {photos} --model {model} --target red_patch"
BAD = {
    "attack missing.jpg --model {model} --target x": "no such file",
    "attack {features} --model {model} --target x": "cannot read features.h5",
    "attack {photos} --model missing.pt --target x": "no such model",
    "attack {photos} --model {guide} --target x": "no checkpoint",
    "attack {photos} --model {model} --target red": "nearest names are: red patch",
    "attack {photos} --model {model}": "--target",
    "attack {photos} --attention {features}": "kind 'features'; this needs attention",
    "attack {photos} --attention {guide}": "not a whole HDF5 file",
    "attack {photos} --attention {attention} --model toys:Dim": "made with other weights",
    f"{ATTACK} --eps 0.03": "write --eps 8",
    f"{ATTACK} --eps 2.5": "2 or 3",
    f"{ATTACK} --box 10,10,200,200": "fractions",
    f"{ATTACK} --shard 3/2": "--shard",
    f"{ATTACK} --device tpu": "--device",
    f"{ATTACK} --method caa": "--labels",
    f"{ATTACK} --defence fog": "unknown corruption",
    "extract-features {guide} --model {model} --layer top": "no layer 'top'",
    "attention {features} --model {model} --target blue-patch": "sees no blue patch in guide.png; it sees red patch",
    "eot-attack {clothes} --model toys:People": "needs styled",
    "eot-attack {styled} --model {model}": "no class 'person'",
    "eot-attack {styled} --model toys:People --transforms fog": "no transform",
    "export {adversarial} --format yolo": "--labels",
    "export {adversarial} --images {photos}": "universal",
    "audit {model} {photos} --budget 10": "unit",
}


@pytest.mark.parametrize("command", BAD)
def test_bad_input_gets_one_line_and_leaves_nothing(made, cli, tmp_path, command):
    ran = cli(*(word.format(**vars(made)) for word in command.split()), "-o", tmp_path / "out")
    assert (ran.code, ran.out, len(ran.err.splitlines())) == (2, "", 1)
    assert BAD[command] in ran.err and not list(tmp_path.iterdir())


def test_eps_as_a_fraction_of_255(made, cli, tmp_path):
    cli(*ATTACK.format(**vars(made)).split(), "--eps", "8/255", "--steps", 1, "-o", tmp_path / "a.h5")
    assert json.loads(cli("inspect", tmp_path / "a.h5", "--json").out)["settings"]["eps"] == 8
    assert "--eps 8/255" in cli("inspect", tmp_path / "a.h5").out


def test_help_imports_nothing_heavy():
    script = "import sys; import advtools.stages.cli; print({'torch', 'numpy', 'h5py', 'cv2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
    assert subprocess.check_output([sys.executable, "-m", "advtools", "--version"], text=True).startswith("advtools 0.")


def test_a_failed_stage_fails_those_after_it():
    script = "advtools parse-clothes missing.jpg | advtools inspect -; echo ${PIPESTATUS[@]}"
    ended = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert ended.stdout == "2 2\n" and "the stage before this one failed" in ended.stderr


def test_an_output_never_replaces_an_input(made, cli, tmp_path):
    root = shutil.copytree(made.root, tmp_path / "copy")
    (root / "link.h5").symlink_to(root / "clothes.h5")
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    for command in (
        ["select-style", root / "clothes.h5", "-o", root / "link.h5"],
        ["attack", root / "photos", "--model", made.model, "--target", RED, "-o", root / "guide.png"],
        [
            "attention",
            root / "features.h5",
            "--model",
            made.model,
            "--target",
            RED,
            "--heatmap",
            root / "guide.png",
            "-o",
            root / "new.h5",
        ],
        ["evaluate", root / "adversarial.h5", "--model", made.model, "--json", root / "adversarial.h5"],
        ["export", root / "adversarial.h5", "-o", root / "photos"],
    ):
        assert cli(*command).code == 2
    assert before == {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_export_replaces_its_own_pictures_unless_they_were_attacked(made, tmp_path):
    assert stages.export(made.adversarial, tmp_path) == stages.export(made.universal, tmp_path)
    with pytest.raises(InputError, match="is an input"):
        stages.export(made.universal, tmp_path, images=tmp_path)


def test_stored_names_cannot_leave_the_folder(made, tmp_path):
    path = shutil.copy(made.adversarial, tmp_path)
    with h5py.File(path, "a") as file:
        for group, name in zip(
            file["items"].values(), ["../../x.png", f"{tmp_path}/x.png", "..\\x.png", "..", "a\0" * 900]
        ):
            group["info"] = np.bytes_(json.dumps(json.loads(group.pop("info")[()]) | {"name": name}))
    written = stages.export(path, tmp_path / "a/b")
    assert len(set(written)) == 5 and set(tmp_path.rglob("*.png")) == set(written) == set((tmp_path / "a/b").iterdir())


@pytest.mark.parametrize(("kind", "labels"), [("yolo", ""), ("coco", "instances.json")])
def test_exports_for_training_carry_the_true_labels(made, tmp_path, kind, labels):
    (tmp_path / "truth").mkdir()
    (tmp_path / "truth/0.txt").write_text("1 0.25 0.25 0.25 0.25")
    assert len(stages.export(made.adversarial, tmp_path / "out", format=kind, labels=tmp_path / "truth")) == 5
    found = Labels(tmp_path / "out" / labels).of("0.png", (96, 128))
    assert (found.labels, found.boxes.tolist()) == (["blue patch"], [[16, 12, 48, 36]])
    assert len(Labels(tmp_path / "out" / labels).of("1.png", (96, 128))) == 0


def test_samples_are_seeded_and_disjoint(made, tmp_path):
    clear = save(tmp_path / "clear.png", picture(20, patch=(250, 0, 0)))
    sources = [made.photos, made.people / "0.png", clear, shutil.copy(made.photos / "1.png", tmp_path / "twin.png")]

    def drawn(folder, seed, victims=4):
        lists = stages.sample(sources, tmp_path / folder, victims, 2, RED, model=made.model, seed=seed)
        return {name: path.read_text().splitlines()[1:] for name, path in lists.items()}

    first = drawn("a", 0)
    assert first == drawn("b", 0) != drawn("c", 1)
    assert first["guide-red-patch"] == [str(clear)] and len({line for lines in first.values() for line in lines}) == 7
    with pytest.raises(InputError, match="only 6"):
        drawn("d", 0, victims=5)
