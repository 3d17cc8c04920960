"""Steps through the real resizing."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from advtools.attacks import rounding
from advtools.attacks.view import View, as_levels
from advtools.models.contract import Detector
from advtools.models.spec import Resize


def view_of(shape, method="bytes"):
    model = Detector()
    model.spec = SimpleNamespace(resize=Resize("letterbox", 16, 16, 8, method))
    return View(model, shape)


def drawn(shape, eps):
    """The ends of a photo that reaches both ends of the range, and a photo between them."""
    rng = np.random.default_rng(0)
    clean = rng.integers(-20, 276, (*shape, 3)).clip(0, 255)
    changes = (-eps, eps, rng.integers(-eps, eps + 1, clean.shape))
    return [(clean + change).clip(0, 255).astype(np.uint8) for change in changes]


@pytest.mark.parametrize("eps", [1, 4])
@pytest.mark.parametrize("shape", [(7, 13), (12, 5), (1, 3), (11, 21), (16, 32)])
def test_a_slope_is_what_the_real_canvas_does_between_the_ends_of_one_pixel(shape, eps):
    view, (*ends, photo) = view_of(shape), drawn(shape, eps)
    resize, images = view.model.spec.resize, (as_levels([photo], "cpu") / 255).requires_grad_()
    canvas = rounding.real_canvas(view, images, [ends])
    assert np.array_equal(canvas.detach(), resize.canvas(photo)[0])

    weights = torch.randn(canvas.shape, generator=torch.Generator().manual_seed(0))
    slopes = torch.autograd.grad((canvas * weights).sum(), images)[0][0].permute(1, 2, 0)
    for place in np.ndindex(photo.shape):
        low, high = photo.copy(), photo.copy()
        low[place], high[place] = ends[0][place], ends[1][place]
        change = (resize.canvas(high)[0] - resize.canvas(low)[0]) * 255 / (high[place] - low[place])
        assert slopes[place].item() == pytest.approx((change * weights.numpy()).sum(), abs=1e-3)


def test_only_a_resizing_of_bytes_rounds():
    assert rounding.rounds(view_of((7, 13)))
    assert not any(map(rounding.rounds, [view_of((7, 16)), view_of((7, 13), "float"), view_of((7, 13), "antialias")]))
