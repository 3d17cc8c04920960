import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from advtools.stages.cli import main
from hypothesis import settings
from toys import RED, picture, save

from advtools import stages
from advtools.files import images

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """A cache of the tests' own; and child processes find this interpreter's commands and the toy models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADVTOOLS_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "tests"), str(ROOT / "examples")]), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def assets():
    if not os.environ.get("ADVTOOLS_ASSETS"):
        pytest.skip("set ADVTOOLS_ASSETS to test on real weights and photos")
    return Path(os.environ["ADVTOOLS_ASSETS"])


@pytest.fixture(scope="session")
def bus():
    return images.decode(images.sample_photos()[0].read_bytes())


@pytest.fixture
def cli(capfd):
    """Run the command in this process."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return SimpleNamespace(code=ended.value.code or 0, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """Photos, and a file of each kind made from them with the toy models. Tests leave them as they are."""
    root = tmp_path_factory.mktemp("made")
    own = SimpleNamespace(
        root=root, model="own_model:build", photos=root / "photos", people=root / "people", masks=root / "masks"
    )
    for seed, shape in enumerate([(96, 128), (96, 128), (128, 96), (100, 110), (300, 400)]):
        save(own.photos / f"{seed}.png", picture(seed, shape, patch=(40, 40, 220) if seed == 0 else None))
    for seed in range(3):
        mask = np.zeros((96, 128), np.uint8)
        mask[8:44, 8:44] = 255 * (seed < 2)
        save(own.people / f"{seed}.png", picture(seed, patch=(150, 120, 120) if seed < 2 else None))
        save(own.masks / f"{seed}.png", mask)
    own.guide = save(root / "guide.png", picture(9, patch=(220, 40, 40)))
    own.features = stages.extract_features(own.guide, own.model, output=root / "features.h5")
    own.attention = stages.attention(own.features, RED, model=own.model, output=root / "attention.h5")
    own.adversarial = stages.attack(own.photos, model=own.model, target=RED, output=root / "adversarial.h5")
    own.universal = stages.universal(own.photos, model=own.model, target=RED, steps=20, output=root / "universal.h5")
    own.clothes = stages.parse_clothes(own.people, own.masks, root / "clothes.h5")
    own.styled = stages.select_style(own.clothes, output=root / "styled.h5")
    own.hidden = stages.eot_attack(own.styled, "toys:People", root / "hidden.h5", steps=60)
    return own
