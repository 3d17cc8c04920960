"""The guide-free objective: raise the target's confidence at the wanted box, and leave the rest of the photo be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advtools.attacks.view import View
from advtools.metrics.success import MATCH, outside
from advtools.models.contract import Candidates, pick
from advtools.models.detections import Detections

NEAREST = 24
SHORTLIST = 128
WEIGHT = 0.6  # of holding, against the goal
SLACK = 0.3  # log-confidence by which held objects stay clear of the threshold


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU of boxes [..., 4] that broadcast."""
    (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = first.unbind(-1), second.unbind(-1)
    shared = (ax1.minimum(bx1) - ax0.maximum(bx0)).clamp(min=0) * (ay1.minimum(by1) - ay0.maximum(by0)).clamp(min=0)
    return shared / ((ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - shared + 1e-6)


def nearest(found: Candidates, box: Tensor, count: int) -> Candidates:
    """The candidates that overlap a box most."""
    return found.take(box_iou(found.boxes.detach(), box).topk(min(count, found.boxes.shape[1])).indices)


class Seat(NamedTuple):
    """Where in a pyramid the candidates are looked for."""

    level: int = 0  # counted from the coarsest, whose cells see the most pixels
    lean: tuple[float, float] | None = None  # only the cells this far from the box's middle, in its sides


@dataclass(frozen=True)
class Merit:
    """How the candidates at the box are weighed."""

    focus: float = 0.5  # low: many candidates rise together, which is quick; high: all goes to the best one
    sharpening: float = 0  # what the focus gains for each unit of the best one's confidence
    fit: float = 0.75  # IoU beyond which a box need not improve
    by_fit: float = 3  # the weight of that IoU, against confidence
    by_class: float = 0  # weight moved from objectness to the class's score, in a model that has both
    seat: Seat | None = None
    sharing: int = NEAREST  # candidates that share the work
    roams: int = 0  # how many of the candidates are chosen by merit, and not by overlap
    ease: float = 0.3  # what is left of the goal's weight while it is reached and other objects are not held
    worst: int = 4  # the extra objects that a step works against
    lenient: bool = False  # any step that seems to reach the goal is worth a check, whatever else is amiss


@dataclass(frozen=True)
class Goal:
    """One model's class number, the box in its view's pixels, and the confidence to reach."""

    number: int
    box: Tensor  # [4], or one for each image: [B, 1, 4]
    conf: float
    merit: Merit = Merit()
    photo: Tensor | None = None  # the box to which the prediction path clips all others, shaped like `box`
    seated: Tensor | None = None  # [B, N] the candidates that a `Seat` means, counted back from the last

    def _merit(self, log_conf: Tensor, fit: Tensor) -> Tensor:
        return log_conf + self.merit.by_fit * (fit.clamp(max=self.merit.fit) + 1e-3).log()

    def shortlist(self, found: Candidates) -> Candidates:
        """All that a loss here looks at: first the candidates that share the work, then the most confident ones."""
        count = found.boxes.shape[1]
        if self.photo is not None:
            corners = found.boxes.unflatten(2, (2, 2)).clamp(*self.photo[..., None, :].split(2, -1))
            found = replace(found, boxes=corners.flatten(2))
        with torch.no_grad():
            if self.seated is None:
                near = self._near(found)
            else:
                near = (count + self.seated).gather(1, self._near(found.take(count + self.seated)))
            rows = found.log_conf().scatter(1, near, 1).topk(min(SHORTLIST, count)).indices
        return found.take(rows)

    def _near(self, found: Candidates) -> Tensor:
        count, merit = found.boxes.shape[1], self.merit
        rank = fit = box_iou(found.boxes, self.box)
        if merit.roams:
            closest = fit.topk(min(merit.sharing - merit.roams, count)).indices
            rank = self._merit(found.log_conf(self.number), fit).scatter(1, closest, 1)
        return rank.topk(min(merit.sharing, count)).indices

    def loss(self, found: Candidates) -> tuple[Tensor, Tensor]:
        """The loss on a shortlist, and whether the real prediction path is likely to report the object."""
        near = found.take(slice(self.merit.sharing))
        log_conf, fit = near.log_conf(self.number), box_iou(near.boxes, self.box)
        is_target = torch.arange(near.logits.shape[2], device=self.box.device) == self.number
        lead = near.logits[..., self.number] - near.logits.masked_fill(is_target, -30).amax(-1)
        merit = self._merit(log_conf, fit) + F.logsigmoid(lead + 2) * (log_conf > -2)
        if self.merit.by_class and near.objectness is not None:
            merit = merit + self.merit.by_class * (log_conf - 2 * F.logsigmoid(near.objectness))
        if near.proposal is not None:
            merit = merit + F.logsigmoid(near.proposal)

        # A more confident box of the class that fits badly would take a well-placed one's place in NMS.
        # So may one that seems as confident: bfloat16 makes ties that the prediction path breaks either way.
        best, place = torch.where((fit > MATCH) & (lead > 0), log_conf, -1e4).detach().max(1, keepdim=True)
        top, rows = found.log_conf(self.number).topk(min(NEAREST, found.boxes.shape[1]))
        boxes = pick(found.boxes, rows)
        rival_fit = box_iou(boxes, self.box)
        rivals = (rival_fit <= MATCH) & (box_iou(boxes, pick(near.boxes, place)) > 0.45) & (top >= best) & (best > -2)
        eclipse = ((top - 3 * (rival_fit + 1e-3).log()) * rivals).sum(1) / rivals.sum(1).clamp(min=1)
        ready = (best[:, 0] > math.log(self.conf)) & ~rivals.any(1)
        focus = self.merit.focus + self.merit.sharpening * log_conf.detach().amax(1).exp()
        # A mean, so that the loop can compare steps: a soft maximum has this gradient, but falls as the focus rises.
        return eclipse - (merit * (merit.detach() * focus[:, None]).softmax(1)).sum(1), ready

    @torch.no_grad()
    def reached(self, found: Candidates) -> Tensor:
        return self.loss(self.shortlist(found))[1]


class Hold:
    """Keeps the clean detections outside the wanted box above the threshold, and all other objects below it."""

    def __init__(
        self, views: Sequence[View], clean: Sequence[Detections], wanted: Sequence[np.ndarray], conf: float
    ) -> None:
        """One view, the clean detections and the wanted box for each row."""
        names, size = views[0].model.spec.names, (len(views), max(map(len, clean)) + 1)  # no dimension may be empty
        boxes, numbers, needed = np.zeros((*size, 4), np.float32), np.zeros(size, np.int64), np.zeros(size, bool)
        for row, (view, own, box) in enumerate(zip(views, clean, wanted)):
            boxes[row, : len(own)] = view.moved(own.boxes)
            numbers[row, : len(own)] = [names.index(label) for label in own.labels]
            needed[row, : len(own)] = outside(own, box) & view.holds(own.boxes)
        aimed = np.array([view.holds(box) for view, box in zip(views, wanted)])
        self.boxes, self.numbers, self.needed, self.aimed = (
            torch.from_numpy(part).to(views[0].model.device) for part in (boxes, numbers, needed, aimed)
        )
        self.bar, self.suppresses = math.log(conf), views[0].model.spec.nms is not None

    def loss(self, found: Candidates, rows: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
        """The goal's loss on a shortlist with this one added, and whether the photo is worth a check."""
        (loss, ready), aimed = goal.loss(found), self.aimed[rows]
        damage, intact = self._damage(found, rows, goal)
        loss = torch.where(ready, loss * goal.merit.ease, loss) * aimed + damage
        return loss, (ready | ~aimed) & (intact | goal.merit.lenient)

    def _damage(self, found: Candidates, rows: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
        boxes, numbers, bar = self.boxes[rows], self.numbers[rows], self.bar
        fit = box_iou(found.boxes[:, :, None], boxes[:, None])  # [B, candidates, objects]
        log_conf = found.log_conf()
        each = F.logsigmoid(found.logits.gather(2, numbers[:, None].expand_as(fit)))
        each = each + (0 if found.objectness is None else F.logsigmoid(found.objectness)[..., None])
        held = (each + 3 * ((fit + 1e-3) / 0.65).clamp(max=1).log()).amax(1)
        short = torch.where(self.needed[rows], bar - held, -1)

        best = found.logits.argmax(-1)
        known = (fit > MATCH) & (best[..., None] == numbers[:, None])
        at_box = box_iou(found.boxes, goal.box)
        wanted = (best == goal.number) & (at_box > MATCH)
        allowed, excess = torch.cat([known, wanted[..., None]], 2), log_conf - bar
        if not self.suppresses:  # a second box on an object is reported too, and is so sure that only its odds move
            closeness = torch.cat([fit, at_box[..., None]], 2) * allowed
            allowed = allowed & (closeness == closeness.amax(2, keepdim=True))  # real objects may overlap: one each
            allowed = allowed & (log_conf[..., None] == log_conf[..., None].where(allowed, -1e4).amax(1, keepdim=True))
            excess = (excess - (-log_conf.expm1()).clamp(min=1e-30).log() + math.log(-math.expm1(bar))) / 4
        over = torch.where(allowed.any(2), -1, excess)
        worst = over.topk(min(goal.merit.worst, over.shape[1])).values
        loss = (short + SLACK).relu().sum(1) + (worst + SLACK).relu().sum(1)
        return loss * WEIGHT, (short.amax(1) < 0) & (over.amax(1) < 0)
