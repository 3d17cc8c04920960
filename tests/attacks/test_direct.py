"""The goal, on made-up candidates."""

import pytest
import torch

from advtools.attacks.direct import NEAREST, Goal, Merit
from advtools.models.contract import Candidates

BOX = torch.tensor([0.0, 0, 100, 100])


def candidates(*kinds):
    """From (count, box, the first of two classes' logit)."""
    boxes, logits = zip(*((box, [logit, -20]) for count, box, logit in kinds for _ in range(count)))
    return Candidates(torch.tensor([boxes], dtype=torch.float), torch.tensor([logits], dtype=torch.float))


def test_a_box_counts_as_the_prediction_path_clips_it():
    found = candidates((1, [-150, 0, 100, 100], 3))
    assert not Goal(0, BOX, 0.5).reached(found)
    assert Goal(0, BOX, 0.5, photo=torch.tensor([0.0, 0, 640, 480])).reached(found)


@pytest.mark.parametrize(("logit", "reached"), [(2.9, True), (3, False), (3.1, False)])
def test_a_badly_placed_box_must_be_less_confident_and_not_just_tie(logit, reached):
    found = candidates((1, [0, 0, 100, 60], 3), (1, [0, 0, 100, 45], logit))
    assert Goal(0, BOX, 0.5).reached(found).item() == reached


def test_the_loss_falls_as_confidence_rises_although_the_focus_rises_too():
    """The loop keeps the step of the lowest loss."""
    goal = Goal(0, BOX, 0.5, Merit(0.2, sharpening=15))
    losses = [goal.loss(candidates((NEAREST, BOX.tolist(), logit)))[0].item() for logit in range(-8, 3)]
    assert losses == sorted(losses, reverse=True)


def test_roaming_keeps_a_confident_candidate_that_others_outdo_in_overlap():
    found = candidates((40, [0, 0, 100, 90], -9), (1, [0, 0, 100, 48], 1))
    best = [
        Goal(0, BOX, 0.5, Merit(roams=roams)).shortlist(found).logits[0, :NEAREST, 0].max().item() for roams in (0, 12)
    ]
    assert best == [-9, 1]
