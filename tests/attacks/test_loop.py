"""The loop and its rules, on problems whose optimum is known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from own_model import Patches
from toys import picture

from advtools.attacks import attention
from advtools.attacks.context import Statistics
from advtools.attacks.loop import State, optimise
from advtools.attacks.rules import LBFGS, Adam, DeepFool, Momentum, Sign, Trials
from advtools.attacks.spaces import Ball
from advtools.attacks.tfa import FeatureLoss
from advtools.attacks.view import Scene, Victim, around
from advtools.models.detections import Detections

GREY = torch.full((2, 3, 2, 2), 100.0)


def accept(rows, images):
    return [True] * len(rows)


def towards(*levels):
    def objective(images, rows, step):
        loss = (images * 255 - torch.tensor(levels)[rows].view(-1, 1, 1, 1)).square().mean((1, 2, 3))
        return loss, loss < 0.01

    return objective


@pytest.mark.parametrize("rule", [Sign(1), Momentum(3, 5), Adam(2, 0.1), LBFGS(1)])
def test_each_rule_finds_the_nearest_point_of_the_ball(rule):
    outcome = optimise(Ball(GREY, 8), towards(104, 30), rule, State(0, GREY, []), 40)
    assert outcome.variable.round().flatten(1).unique(dim=1).tolist() == [[104], [92]]


def test_deepfool_reaches_a_linear_boundary_in_one_step():
    def objective(images, rows, step):
        loss = images.mean((1, 2, 3)) * 255 - 90
        return loss, loss < 1e-3

    outcome = optimise(Ball(GREY, 255), objective, DeepFool(), State(0, GREY, []), 9, accept)
    assert outcome.steps == [1, 1] and outcome.variable.mean() == pytest.approx(89.8, abs=0.01)


def test_finished_images_leave_the_batch_if_the_check_agrees():
    run = (Ball(GREY, 8), towards(102, 105), Sign(1))
    assert optimise(*run, State(0, GREY, []), 20, accept).steps == [2, 5]
    assert optimise(*run, State(0, GREY, []), 20, lambda rows, _: [row == 1 for row in rows]).steps == [20, 5]


def test_the_best_iterate_is_kept_unless_the_last_is_asked_for():
    run = (Ball(GREY, 50), towards(110, 130), Trials(torch.tensor([111.0, 129, 60])))
    assert optimise(*run, State(0, GREY, []), 3).variable[:, 0, 0, 0].tolist() == [111, 129]
    assert optimise(*run, State(0, GREY, []), 3, keep_best=False).variable[:, 0, 0, 0].tolist() == [60, 60]


def test_a_missing_gradient_is_reported():
    assert optimise(Ball(GREY, 8), towards(100, 90), Sign(1), State(0, GREY, []), 2).gradient == [False, True]


@given(st.integers(1, 400), st.integers(1, 400), st.floats(0, 0.8), st.floats(0, 0.8))
def test_a_window_is_a_crop_of_the_canvas(height, width, x, y):
    model, photo = Patches(), picture(0, (height, width))
    model.local = True
    scene = Scene(
        [model], (height, width), around(np.array([x, y, x + 0.2, y + 0.2]) * [width, height, width, height], 4)
    )
    left, top, right, bottom = scene.views[0].window
    real = model.spec.resize.canvas(photo)[0][..., top:bottom, left:right]
    np.testing.assert_allclose(scene.views[0].canvas(scene.crop([photo]) / 255, scene.region), real, atol=1.1 / 255)


def test_a_large_photo_shows_the_model_what_was_optimised():
    model = Patches()
    victim = Victim.of(picture(0, (700, 900)), [model])
    work = victim.work + np.random.default_rng(0).integers(0, 9, victim.work.shape, np.uint8)
    assert np.abs(model.spec.resize.scaled(victim.enlarged(work), work.shape[:2]).astype(int) - work).max() <= 1


@pytest.mark.parametrize("mode", ["dual", "class", "spatial", "none"])
def test_the_published_equations(mode):
    model, guide, victim = Patches().requires_grad_(False), picture(0, patch=(150, 120, 120)), picture(1)
    canvas, other = (torch.from_numpy(model.spec.resize.canvas(x)[0]) for x in (guide, victim))
    features = model.net[0](canvas).requires_grad_()
    gradient = torch.autograd.grad(model.net[1](features)[0, 0].flatten().topk(10).values.sigmoid().sum(), features)[0]
    by_class, by_place = gradient.mean((2, 3), keepdim=True).relu(), features.detach().relu()
    weight = {"dual": by_class * by_place, "class": by_class, "spatial": by_place, "none": 1}[mode]
    made = attention.published(model, guide, {"net.0": features[0].detach()}, 0, np.array([8, 8, 44, 44]), mode)
    loss = FeatureLoss(made, Scene([model], (96, 128)).views)({"net.0": model.net[0](other)}, torch.arange(1))
    torch.testing.assert_close(loss[0], (weight * (model.net[0](other) - features)).square().sum() / (12 * 16))


def test_caa_plans_follow_the_labels():
    def objects(*labels):
        return Detections(
            np.array([[10.0 + 30 * i, 10, 30 + 30 * i, 30] for i in range(len(labels))]), np.ones(len(labels)), labels
        )

    statistics = Statistics.of(
        [
            ((300, 400), objects("Cat", "book", "book")),
            ((300, 400), objects("sofa", "cat")),
            ((300, 400), objects("dog", "car")),
        ],
        "cat",
    )
    assert {name: share for name, (share, _) in statistics.companions.items()} == {"book": 2 / 3, "sofa": 1 / 3}
    plans = statistics.plans(
        objects("dog"),
        "cat",
        np.array([150.0, 100, 250, 200]),
        (300, 400),
        ["cat", "dog", "book", "couch"],
        np.random.default_rng(0),
    )
    assert plans[0].labels == ["cat", "dog"] and [len(plan) for plan in plans] == [2, 2, 3, 4, 5, 6]
    assert set(plans[-1].labels[1:]) <= {"book", "couch"}
