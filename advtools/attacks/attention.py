"""TFA's attention (Equations 3 to 6), as published and as tuned."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from advtools.attacks.direct import Goal, box_iou, nearest
from advtools.attacks.loop import State, optimise
from advtools.attacks.rules import Momentum
from advtools.attacks.spaces import Ball
from advtools.attacks.tfa import Guide
from advtools.attacks.view import as_levels
from advtools.errors import InputError
from advtools.models.contract import Candidates, Detector, pick
from advtools.models.detections import sides
from advtools.models.spec import PAD
from advtools.settings import Mode

type Maps = dict[str, Tensor]
OBJECT_SIDE = 0.27  # of the tuned guide's object, as a share of the canvas's width


def _gradients(
    model: Detector,
    canvas: Tensor,
    layers: Sequence[str],
    score: Callable[[Candidates], Tensor],
    near: Tensor | None = None,
) -> tuple[Maps, Maps]:
    """Each layer's features [C, h, w], and the gradient of a score with respect to them."""
    features, found = model.run(canvas.requires_grad_(), layers, near=near)
    assert found is not None
    gradients = torch.autograd.grad(score(found), list(features.values()), materialize_grads=True)
    return {name: value[0].detach() for name, value in features.items()}, {n: g[0] for n, g in zip(features, gradients)}


def _combined(factors: dict[str, tuple[Tensor, Tensor]], features: Maps, mode: Mode) -> Maps:
    """Equation 6 and its ablations, from each layer's class and spatial attention."""
    weights = {
        layer: torch.ones_like(features[layer])
        * (by_class if mode in ("dual", "class") else 1)
        * (by_place if mode in ("dual", "spatial") else 1)
        for layer, (by_class, by_place) in factors.items()
    }
    if not any(weight.any() for weight in weights.values()) or not all(w.isfinite().all() for w in weights.values()):
        raise InputError(
            f"the target's confidence has no usable gradient at {', '.join(weights)}; choose other layers, or a guide "
            "whose object is of a size that these detect"
        )
    return weights


def published(model: Detector, pixels: np.ndarray, features: Maps, number: int, box: np.ndarray, mode: Mode) -> Guide:
    """Attention on the guide as it is, whose `features` were extracted before."""

    def confidence(found: Candidates) -> Tensor:
        # The single best candidate would reach only one level of a pyramid.
        return found.log_conf(number).topk(min(10, found.boxes.shape[1])).values.exp().sum()

    canvas, frame = model.spec.resize.canvas(pixels)
    _, gradients = _gradients(model, torch.from_numpy(canvas).to(model.device), list(features), confidence)
    factors = {
        n: (gradients[n].mean((1, 2), keepdim=True).relu(), features[n].relu()) for n in features
    }  # Equations 3-5
    return Guide(features, _combined(factors, features, mode), frame.canvas, frame.to_canvas(box))


def _staged(model: Detector, pixels: np.ndarray, box: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """The guide on a canvas, its object centred and scaled to a size that fits any photo; and the object's box."""
    height, width = model.spec.resize.frame((480, 640)).canvas
    size, middle = np.maximum(sides(box), 1), np.array([width, height]) // 2 // model.stride * model.stride
    scale = min(OBJECT_SIDE * width / np.sqrt(size.prod()), 0.7 * height / size.max())
    centre = (box[:2] + box[2:]) / 2
    if scale < 1:  # a plain warp would alias
        pixels = cv2.resize(
            pixels, [max(1, round(side * scale)) for side in pixels.shape[1::-1]], interpolation=cv2.INTER_AREA
        )
    matrix = np.c_[np.eye(2) * max(scale, 1), (middle - centre * scale).round()]
    canvas = cv2.warpAffine(pixels, matrix, (width, height), borderValue=(PAD,) * 3)
    return as_levels([canvas], model.device), np.r_[middle - size * scale / 2, middle + size * scale / 2]


def tuned(
    model: Detector, pixels: np.ndarray, layers: Sequence[str], number: int, box: np.ndarray, mode: Mode
) -> Guide:
    """Attention on a guide that is first scaled, and sharpened to a higher confidence.

    The published weights fall on so few values that matching those leaves the box, and often the class, open.
    These are flatter, take channels that count against the class too, and mark the cells that the score depends on.
    """
    centre = (box[:2] + box[2:]) / 2 / pixels.shape[1::-1]
    levels, box = _staged(model, pixels, box)
    goal = Goal(number, levels.new_tensor(box), 0.5)

    def doubt(images: Tensor, rows: Tensor, step: int) -> tuple[Tensor, Tensor]:
        return goal.loss(goal.shortlist(model.candidates(images, goal.box, fast=True)))

    def evidence(found: Candidates) -> Tensor:
        near = nearest(found, goal.box, 64)
        merit = near.log_conf(number) + 3 * (box_iou(near.boxes, goal.box) + 1e-3).log()
        best = merit.topk(min(30 if model.local else 1, merit.shape[1])).indices
        return sum(pick(part, best).sum() for part in (near.logits[..., number], near.objectness) if part is not None)  # type: ignore[return-value]

    sharp = optimise(Ball(levels, 8), doubt, Momentum(2, 10), State(0, levels, []), 10 if model.local else 4).variable
    features, gradients = _gradients(model, sharp.round() / 255, layers, evidence, goal.box)
    factors = {
        n: (g.norm(dim=(1, 2), keepdim=True) ** 0.5, g.norm(dim=0, keepdim=True) ** 0.25) for n, g in gradients.items()
    }
    return Guide(features, _combined(factors, features, mode), (levels.shape[2], levels.shape[3]), box, tuple(centre))
