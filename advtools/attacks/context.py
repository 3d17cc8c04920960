"""The output-space baselines, written afresh as TFA's authors adapted them to fabrication.

TOG: Chow et al., "Adversarial Objectness Gradient Attacks in Real-time Object Detection Systems", 2020.
CAA: Cai et al., "Context-Aware Transfer Attacks for Object Detection", AAAI 2022.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advtools import names
from advtools.attacks.direct import Goal, box_iou, nearest
from advtools.attacks.view import View
from advtools.files.images import Shape
from advtools.metrics.success import outside
from advtools.models.contract import Candidates
from advtools.models.detections import Detections, sides

ASSIGNED = 9  # candidates that answer for a box, about as many as a detector's assigner gives it
HELPERS = 5


def _presence(near: Candidates, numbers: Tensor) -> Tensor:
    """[B, K] cross-entropy of objectness against 1, and of the classes against `numbers` [B, K]."""
    wanted = F.one_hot(numbers, near.logits.shape[2]).float()
    loss = F.binary_cross_entropy_with_logits(near.logits, wanted, reduction="none").sum(2)
    return loss + sum(F.softplus(-gate) for gate in (near.objectness, near.proposal) if gate is not None)


def tog_loss(found: Candidates, goal: Goal) -> Tensor:
    """Objectness and the target's class score, raised together. As in the paper, nothing shapes the box."""
    near = nearest(found, goal.box, ASSIGNED)
    return _presence(near, torch.full(near.boxes.shape[:2], goal.number, device=goal.box.device)).mean(1)


def plan_loss(found: Candidates, views: Sequence[View], plans: Sequence[Detections]) -> Tensor:
    """A detector's training loss, with each image's plan as its ground truth."""
    losses, background = [], found.log_conf()
    for row, (view, plan) in enumerate(zip(views, plans)):
        boxes = view.boxes(plan.boxes)
        fit = box_iou(found.boxes[row].detach(), boxes[:, None])  # [objects, candidates]
        assigned = fit.topk(min(ASSIGNED, fit.shape[1])).indices
        near = found.take(assigned.view(1, -1).expand(len(plans), -1))
        numbers = torch.tensor([view.model.spec.names.index(label) for label in plan.labels], device=boxes.device)
        each = _presence(near, numbers.repeat_interleave(assigned.shape[1]).expand(len(plans), -1))[row]
        each = each + 1 - box_iou(near.boxes[row], boxes.repeat_interleave(assigned.shape[1], 0))
        unplanned = -torch.log1p(-background[row].exp().clamp(max=0.999)) * (fit.amax(0) < 0.45)
        losses.append((each.sum() + unplanned.sum()) / len(each))
    return torch.stack(losses)


@dataclass(frozen=True)
class Statistics:
    """For each class seen with the target: its share, and its mean distance, width and height in diagonals."""

    companions: dict[str, tuple[float, np.ndarray]]

    @staticmethod
    def of(photos: Iterable[tuple[Shape, Detections]], target: str) -> "Statistics":
        seen: dict[str, list[np.ndarray]] = defaultdict(list)
        for shape, objects in photos:
            boxes, labels = objects.boxes / np.hypot(*shape), [names.canonical(label) for label in objects.labels]
            for pair in combinations(range(len(objects)), 2):
                own, other = pair if labels[pair[0]] == names.canonical(target) else pair[::-1]
                if labels[own] == names.canonical(target):
                    distance = np.linalg.norm((boxes[own] - boxes[other]).reshape(2, 2).mean(0))
                    seen[objects.labels[other]].append(np.r_[distance, sides(boxes[other])])
        total = sum(map(len, seen.values()))
        return Statistics({name: (len(rows) / total, np.mean(rows, 0)) for name, rows in seen.items()})

    def plans(
        self,
        clean: Detections,
        target: str,
        box: np.ndarray,
        shape: Shape,
        known: Sequence[str],
        rng: np.random.Generator,
    ) -> list[Detections]:
        """Plan 0 adds the wanted object. Each later one adds a helper: an object relabelled, or else a new one."""
        helpers = [
            (own, *facts)
            for name, facts in self.companions.items()
            if facts[0] > 0.05 and (own := names.find(name, known))
        ]
        others = clean.where(outside(clean, box))
        boxes, labels = [box, *others.boxes], [target, *others.labels]
        plans = [Detections(np.array(boxes), np.ones(len(boxes)), list(labels))]
        shares = np.array([share for _, share, _ in helpers])
        for place in range(1, HELPERS + 1):
            if helpers:
                name, _, geometry = helpers[rng.choice(len(helpers), p=shares / shares.sum())]
                labels[place : place + 1] = [name]
                if place > len(others):
                    boxes.append(_beside(box, geometry * np.hypot(*shape), shape, rng))
            plans.append(Detections(np.array(boxes), np.ones(len(boxes)), list(labels)))
        return plans


def _beside(box: np.ndarray, geometry: np.ndarray, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """A box of the usual size at the usual distance, or at half or a quarter of it if that has no room."""
    centre, half, size = (box[:2] + box[2:]) / 2, geometry[1:] / 2, np.array(shape[::-1])
    spot = rng.uniform(0, size)
    for distance in geometry[0] * np.array([1, 0.5, 0.25]):
        room = np.r_[size - centre - half, centre - half] > distance  # east, south, west, north
        if quadrants := [i for i in range(4) if room[i] and room[(i + 1) % 4]]:
            angle = (rng.choice(quadrants) + rng.random()) * np.pi / 2
            spot = centre + distance * np.array([np.cos(angle), np.sin(angle)])
            break
    return np.r_[spot - half, spot + half].clip(0, np.tile(size, 2))
