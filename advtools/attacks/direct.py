"""The guide-free objective: raise the target's confidence at the wanted box, and leave the rest of the photo be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from advtools.attacks.view import View
from advtools.metrics.success import MATCH, outside
from advtools.models.contract import Candidates, pick
from advtools.models.detections import Detections

NEAREST = 24  # candidates that share the work
GOOD_FIT = 0.75  # IoU beyond which a box need not improve
SLACK = 0.15  # log-confidence by which held objects stay clear of the threshold


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU of boxes [..., 4] that broadcast."""
    (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = first.unbind(-1), second.unbind(-1)
    shared = (ax1.minimum(bx1) - ax0.maximum(bx0)).clamp(min=0) * (ay1.minimum(by1) - ay0.maximum(by0)).clamp(min=0)
    return shared / ((ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - shared + 1e-6)


def nearest(found: Candidates, box: Tensor, count: int) -> Candidates:
    """The candidates that overlap a box most."""
    return found.take(box_iou(found.boxes.detach(), box).topk(min(count, found.boxes.shape[1])).indices)


@dataclass(frozen=True)
class Goal:
    """One model's class number and box, in its view's pixels, and the confidence to reach."""

    number: int
    box: Tensor
    conf: float
    focus: float = 0.5  # low: many candidates rise together, which is quick; high: all goes to the best one

    def loss(self, found: Candidates) -> tuple[Tensor, Tensor]:
        """The loss, and whether the real prediction path is likely to report the object."""
        near = nearest(found, self.box, NEAREST)
        log_conf, fit = near.log_conf(self.number), box_iou(near.boxes, self.box)
        is_target = torch.arange(near.logits.shape[2], device=self.box.device) == self.number
        lead = near.logits[..., self.number] - near.logits.masked_fill(is_target, -30).amax(-1)
        merit = log_conf + 3 * (fit.clamp(max=GOOD_FIT) + 1e-3).log() + F.logsigmoid(lead + 2) * (log_conf > -2)
        if near.proposal is not None:
            merit = merit + F.logsigmoid(near.proposal)

        # A more confident box of the class that fits badly would take a well-placed one's place in NMS.
        best, place = torch.where((fit > MATCH) & (lead > 0), log_conf, -1e4).detach().max(1, keepdim=True)
        top, rows = found.log_conf(self.number).topk(min(NEAREST, found.boxes.shape[1]))
        boxes = pick(found.boxes, rows)
        rival_fit = box_iou(boxes, self.box)
        rivals = (rival_fit <= MATCH) & (box_iou(boxes, pick(near.boxes, place)) > 0.45) & (top > best) & (best > -2)
        eclipse = ((top - 3 * (rival_fit + 1e-3).log()) * rivals).sum(1) / rivals.sum(1).clamp(min=1)
        return eclipse - (merit * self.focus).logsumexp(1) / self.focus, (
            best[:, 0] > math.log(self.conf)
        ) & ~rivals.any(1)

    @torch.no_grad()
    def reached(self, found: Candidates) -> Tensor:
        return self.loss(found)[1]


class Hold:
    """Keeps the clean detections outside the wanted box above the threshold, and all other objects below it."""

    MOST = 300  # confident candidates looked at

    def __init__(self, view: View, clean: Sequence[Detections], box: np.ndarray, goal: Goal, conf: float) -> None:
        def padded(rows: list[Tensor]) -> Tensor:  # one row more, so that no dimension is empty
            return pad_sequence([F.pad(row, [0, 0] * (row.ndim - 1) + [0, 1]) for row in rows], batch_first=True).to(
                goal.box.device
            )

        names, self.goal, self.bar = view.model.spec.names, goal, math.log(conf)
        self.boxes = padded([view.boxes(own.boxes) for own in clean])
        self.numbers = padded(
            [torch.tensor([names.index(label) for label in own.labels], dtype=torch.long) for own in clean]
        )
        self.needed = padded([torch.tensor(outside(own, box)) for own in clean])

    def loss(self, found: Candidates, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and whether all seems to hold."""
        boxes, numbers, bar = self.boxes[rows], self.numbers[rows], self.bar
        with torch.no_grad():
            top = found.log_conf().topk(min(self.MOST, found.boxes.shape[1])).indices
        found = found.take(top)
        fit = box_iou(found.boxes[:, :, None], boxes[:, None])  # [B, candidates, objects]
        log_conf = found.log_conf()
        each = F.logsigmoid(found.logits.gather(2, numbers[:, None].expand_as(fit)))
        each = each + (0 if found.objectness is None else F.logsigmoid(found.objectness)[..., None])
        held = (each + 3 * ((fit + 1e-3) / 0.65).clamp(max=1).log()).amax(1)
        short = torch.where(self.needed[rows], bar - held, -1)

        best = found.logits.argmax(-1)
        known = ((fit > MATCH) & (best[..., None] == numbers[:, None])).any(2)
        wanted = (best == self.goal.number) & (box_iou(found.boxes, self.goal.box) > MATCH)
        over = torch.where(known | wanted, -1, log_conf - bar)
        loss = (short + SLACK).relu().sum(1) + (over + SLACK).relu().topk(min(4, over.shape[1])).values.sum(1)
        return loss / 2, (short.amax(1) < 0) & (over.amax(1) < 0)
