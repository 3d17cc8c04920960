"""The objective that every person-hiding method shares: drive people, and their masks, to background."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advtools import names
from advtools.attacks.direct import box_iou
from advtools.attacks.loop import gradient_of, usable
from advtools.attacks.view import Scene
from advtools.models.contract import pick

CANDIDATES, MASKS = 300, 8
HIDDEN = math.log(0.03)  # log-odds at which a person is left alone


class Vanish:
    """With the clean photo's `people` (boxes, by model), each counts alike and is left alone once well hidden.

    Without them the class loss is the published one: cross-entropy to background over the likeliest candidates.
    """

    def __init__(
        self,
        scene: Scene,
        people: Sequence[np.ndarray] | None = None,
        class_weight: float = 1,
        mask_weight: float = 0,
        fast: bool = False,
    ) -> None:
        self.scene, self.weights, self.fast = scene, (class_weight, mask_weight), fast
        self.numbers = [
            view.model.spec.names.index(names.require(names.PERSON, view.model.spec.names, "the model"))
            for view in scene.views
        ]
        self.people = [None if people is None else view.boxes(people[i]) for i, view in enumerate(scene.views)]

        self.idle = people is not None and not any(map(len, people))

    def has_gradient(self, images: Tensor) -> bool:
        """Of the models alone: other losses would give an attack a gradient even if these had none."""
        images = images.detach().requires_grad_()
        return bool(usable(gradient_of(self(images)[1], images)))

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the log-confidence of the likeliest person."""
        losses, peaks = [], []
        for view, number, people in zip(self.scene.views, self.numbers, self.people):
            found = view.model.candidates(view.canvas(images, self.scene.region), fast=self.fast)
            log_conf, rows = found.log_conf(number).topk(min(CANDIDATES, found.boxes.shape[1]))
            if people is None:
                loss = -torch.log(1e-6 - torch.expm1(log_conf)).sum(1)
            else:
                loss = _by_person(log_conf, pick(found.boxes, rows).detach(), people)
            loss = self.weights[0] * loss
            if self.weights[1] and found.masks:
                conf = log_conf[:, :MASKS].detach().exp()
                loss = loss + self.weights[1] * (F.softplus(found.masks(rows[:, :MASKS])).mean((2, 3)) * conf).sum(1)
            losses.append(loss)
            peaks.append(log_conf[:, 0])
        return torch.stack(losses).sum(0), torch.stack(peaks).amax(0)


def _by_person(log_conf: Tensor, boxes: Tensor, people: Tensor) -> Tensor:
    # As odds, so that a model that is all but certain still has a gradient.
    odds = log_conf - torch.log(1e-6 - torch.expm1(log_conf))
    own = box_iou(boxes[:, :, None], people) > 0.35
    each = torch.where(own, 2 * odds[..., None], -1e4).logsumexp(1) / 2
    return F.softplus(each - HIDDEN, beta=3).sum(1)
