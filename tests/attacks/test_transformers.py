"""Fabrication on models that have to see the whole photo."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from own_model import Patches

from advtools.attacks.aim import Aim
from advtools.attacks.direct import Goal, Hold
from advtools.attacks.fabricate import Fabricator
from advtools.attacks.phases import phases
from advtools.attacks.view import View, confined
from advtools.models.backdrop import LIFE, Backdrop
from advtools.models.contract import Candidates
from advtools.models.detections import Detections, slices
from advtools.models.load import load
from advtools.models.locate import locate
from advtools.settings import Fabrication

WINDOW = np.array([64, 32, 160, 128])


class Centred(torch.nn.Module):
    """Gives every pixel a gradient."""

    def forward(self, canvas):
        return 3 * (canvas - canvas.mean((2, 3), keepdim=True))


def test_the_first_phase_changes_only_its_window_and_hands_its_result_on():
    model, photo = Patches().requires_grad_(False), np.full((128, 128, 3), 100, np.uint8)
    model.net.insert(0, Centred())
    aim = Aim(Fabrication(eps=8, box=(0, 0, 0.35, 0.35)), [model], ["red patch"])
    fabricate = Fabricator(aim, [model.predictor()], 1)
    fabricate.phases = [replace(fabricate.phases[0], within=8)]
    (attempt,) = fabricate([photo], [[(Detections(), [])]], [np.random.default_rng(0)])
    changed = (attempt.photo != photo).any(2)
    assert attempt.finished(False) and changed[:64, :64].sum() == changed.sum() > 0
    np.testing.assert_array_equal(attempt.work, attempt.photo)


@pytest.mark.parametrize("nms", [0.45, None])
@pytest.mark.parametrize("twice", [0, 1])
def test_a_second_box_on_an_object_is_harm_only_without_nms(nms, twice):
    model, boxes = Patches(), np.array([[0, 0, 40, 40], [80, 80, 120, 120]], np.float32)
    model.spec = replace(model.spec, nms=nms)
    clean = Detections(boxes[1:], np.ones(1), np.array(["red patch"]))
    hold = Hold([View(model, (128, 128))], [clean], [boxes[0]], 0.5)
    logits = torch.tensor([[[15.0, -20], [15, -20], [12, -20]]], requires_grad=True)
    found = Candidates(torch.from_numpy(boxes[[0, 1, twice]])[None], logits)
    loss, ready = hold.loss(found, torch.arange(1), Goal(0, torch.from_numpy(boxes[0]), 0.5))
    assert ready.item() == (nms is not None)
    push = torch.autograd.grad(loss, logits)[0][0, 2, 0]
    assert (push > 0.1) == (nms is None)  # however sure the model is of it


def test_real_objects_that_overlap_are_no_harm_without_nms():
    model, boxes = Patches(), np.array([[0, 0, 40, 40], [80, 80, 120, 120], [80, 80, 120, 110]], np.float32)
    model.spec = replace(model.spec, nms=None)
    clean = Detections(boxes[1:], np.ones(2), np.array(["red patch"] * 2))
    hold, goal = Hold([View(model, (128, 128))], [clean], [boxes[0]], 0.5), Goal(0, torch.from_numpy(boxes[0]), 0.5)
    found = Candidates(torch.from_numpy(boxes)[None], torch.tensor([[[15.0, -20], [15, -20], [12, -20]]]))
    loss, ready = hold.loss(found, torch.arange(1), goal)
    assert ready.item() and loss.item() == pytest.approx(goal.merit.ease * goal.loss(found)[0].item())


def test_mending_works_against_every_extra_object_at_once_and_checks_an_untidy_photo():
    model, boxes = Patches(), np.array([[12 * n, 0, 12 * n + 10, 10] for n in range(10)], np.float32)
    model.spec = replace(model.spec, nms=None)
    mend = next(phase for phase in phases(Aim(Fabrication(), [model], ["red patch"])) if phase.holds)
    hold = Hold([View(model, (128, 128))], [Detections()], [boxes[0]], 0.5)
    logits = torch.tensor([[[5.0, -20]] + [[-20, 2.0 + n] for n in range(9)]], requires_grad=True)
    goal = Goal(0, torch.from_numpy(boxes[0]), 0.5, mend.merit)
    loss, ready = hold.loss(Candidates(torch.from_numpy(boxes)[None], logits), torch.arange(1), goal)
    assert ready.item() and (torch.autograd.grad(loss, logits)[0][0, 1:, 1] > 0.1).all()


def test_a_backdrop_is_exact_whenever_it_is_renewed():
    model, generator = load(locate("facebook/detr-resnet-50")), torch.Generator().manual_seed(0)
    canvas, backdrop = torch.rand(2, 3, 150, 210, generator=generator).to(model.device), Backdrop(WINDOW)

    @torch.no_grad()
    @model.exact()
    def features(rows):
        return model.run(canvas[rows], model.layers, False)[0][model.layers[0]]

    def error(rows):
        """After a change in the window; as a share of what that change does."""
        before = features(rows)
        canvas[..., *slices(WINDOW)] += torch.randn(3, 96, 96, generator=generator).to(canvas) / 50
        with backdrop.around(torch.tensor(rows)):
            quick = features(rows)
        real = features(rows)
        return ((quick - real).norm() / (before - real).norm()).item()

    exact = [error(rows) < 1e-3 for rows in [[0, 1]] * (LIFE + 1) + [[1]]]
    assert exact == [True, *[False] * (LIFE - 1), True, True]


def test_a_confined_canvas_keeps_its_values():
    canvas = torch.rand(1, 3, 150, 210, requires_grad=True)
    seen = confined(canvas, WINDOW)
    gradient = torch.autograd.grad(seen.sum(), canvas)[0]
    assert seen.equal(canvas) and gradient.sum() == gradient[..., *slices(WINDOW)].sum() == 3 * 96 * 96


def test_a_photo_placed_near_the_box_is_not_mended_on_the_whole(monkeypatch):
    model, taken = Patches().requires_grad_(False), []
    fabricate = Fabricator(Aim(Fabrication(), [model], ["red patch"]), [], 2)

    def run(phase, attempts, scenes):
        """The first photo is placed at once and the second on the whole; both stay untidy."""
        taken.append((phase.within is None, phase.holds, len(attempts)))
        attempts[0].rank = (2, -1)

    monkeypatch.setattr(fabricate, "_run", run)
    fabricate([np.zeros((64, 64, 3), np.uint8)] * 2, [[(Detections(), [])]] * 2, [None] * 2)
    assert taken == [(False, False, 2), (False, True, 1), (True, False, 1), (True, True, 1)]
