import numpy as np
import pytest
import torch

from advtools.attacks.view import as_bytes, as_levels
from advtools.errors import InputError
from advtools.transforms import corruptions, eot
from advtools.transforms.adaptive import through

NAMES = [
    "jpeg:10",
    "median:3",
    "bits:3",
    "resize:0.5+jpeg:75",
    *(f"{kind}:{level}" for kind in ("scale", "blur", "colour", "noise") for level in ("easy", "hard")),
]


def differentiable(photo, transform):
    images = (as_levels([photo], torch.device("cpu")) / 255).requires_grad_()
    result = transform(images)
    gradient = torch.autograd.grad(result.square().sum(), images)[0]
    assert gradient.isfinite().all() and gradient.any()
    assert result.shape == images.shape and not torch.equal(result, images)
    return as_bytes(result[0])


@pytest.mark.parametrize("name", NAMES)
def test_an_attack_sees_the_real_corruption_and_has_a_gradient(bus, name):
    photo, corruption = bus[400:461, 100:175], corruptions.parse(name)
    seen = differentiable(photo, lambda images: through(images, corruption, [np.random.default_rng(0)]))
    assert (seen == corruption(photo, np.random.default_rng(0))).all()
    assert corruption(photo[:1, :2], np.random.default_rng(0)).shape == (1, 2, 3)


@pytest.mark.parametrize("name", eot.PAPER)
def test_the_papers_transforms_are_mild(bus, name):
    photo = bus[400:461, 100:175]
    seen = differentiable(photo, lambda images: eot.transformed(images, [name], True, np.random.default_rng(0)))
    assert np.abs(seen.astype(int) - photo).mean() < {"perspective": 80, "noise": 4}.get(name, 30)


@pytest.mark.parametrize("text", ["jpeg", "jpeg:0", "jpeg:0.75", "blur:4", "bits:9", "fog:1", "noise:nan", "jpeg:easy"])
def test_bad_corruptions(text):
    with pytest.raises(InputError):
        corruptions.parse(text)
