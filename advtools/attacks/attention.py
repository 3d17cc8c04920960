"""TFA's attention (Equations 3 to 6), as published and as tuned."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import cv2
import numpy as np
import torch
from torch import Tensor

from advtools.attacks.direct import Goal
from advtools.attacks.loop import State, optimise
from advtools.attacks.rules import Momentum
from advtools.attacks.spaces import Ball
from advtools.attacks.tfa import Guide
from advtools.attacks.view import as_levels
from advtools.errors import InputError
from advtools.models.contract import Detector
from advtools.models.spec import PAD

Mode = Literal["dual", "class", "spatial", "none"]
TOP = 10  # candidates whose confidence is differentiated: the single best reaches only one level of a pyramid
K = dict(size=0.35, steps=10, eps=8, top=10, focus=1.0, floor=0.0, norm=0)


def _weights(features: Tensor, gradient: Tensor, mode: Mode) -> Tensor:
    by_class = gradient.mean((1, 2), keepdim=True).relu() if mode in ("dual", "class") else 1  # Equations 3 and 4
    by_place = features.relu() if mode in ("dual", "spatial") else 1  # Equation 5
    return torch.ones_like(features) * by_class * by_place  # Equation 6


def _gradients(model: Detector, canvas: Tensor, layers: Sequence[str], number: int, box: np.ndarray | None) -> tuple[dict, dict]:
    """Each layer's features, and the gradient of the target's confidence (of its log, at `box`) with respect to them."""
    near = None if box is None else canvas.new_tensor(box)
    features, found = model.run(canvas.requires_grad_(), layers, near=near)
    assert found is not None
    if near is None:
        score = found.log_conf(number).topk(min(TOP, found.boxes.shape[1])).values.exp().sum()
    else:
        merit = Goal(number, near, 0.5).terms(found)
        best = (merit[1] + 3 * (merit[2] + 1e-3).log()).topk(min(K["top"], merit[1].shape[1])).indices
        score = merit[0].logits[..., number].gather(1, best).sum()
        if merit[0].objectness is not None:
            score = score + merit[0].objectness.gather(1, best).sum()
    gradients = torch.autograd.grad(score, list(features.values()), materialize_grads=True)
    return {name: value[0].detach() for name, value in features.items()}, {n: g[0] for n, g in zip(features, gradients)}


def _checked(guide: Guide) -> Guide:
    if not any(weight.any() and weight.isfinite().all() for weight in guide.weights.values()):
        raise InputError(f"the target's confidence has no gradient at {', '.join(guide.weights)}; choose other layers")
    return guide


def published(model: Detector, pixels: np.ndarray, features: dict[str, Tensor], number: int, box: np.ndarray, mode: Mode) -> Guide:
    """Attention on the guide as it is, whose `features` were extracted before."""
    canvas, frame = model.spec.resize.canvas(pixels)
    _, gradients = _gradients(model, torch.from_numpy(canvas).to(model.device), list(features), number, None)
    weights = {layer: _weights(features[layer], gradients[layer], mode) for layer in features}
    return _checked(Guide(features, weights, frame.canvas, frame.to_canvas(box)))


def _staged(model: Detector, pixels: np.ndarray, box: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """The guide on a canvas, its object centred and scaled to a size that fits any photo; and the object's box."""
    height, width = model.spec.resize.frame((480, 640)).canvas
    scale = min(K["size"] * width / np.sqrt(np.prod(box[2:] - box[:2])), 0.7 * height / (box[2:] - box[:2]).max())
    small = cv2.resize(pixels, [max(1, round(side * scale)) for side in pixels.shape[1::-1]], interpolation=cv2.INTER_AREA)
    shift = (np.array([width, height]) / 2 - (box[:2] + box[2:]) / 2 * scale).round()
    canvas = cv2.warpAffine(small, np.c_[np.eye(2), shift], (width, height), borderValue=(PAD,) * 3)
    return as_levels([canvas], model.device), box * scale + np.tile(shift, 2)


def tuned(model: Detector, pixels: np.ndarray, layers: Sequence[str], number: int, box: np.ndarray, mode: Mode) -> Guide:
    """Attention on a guide that is first scaled and sharpened, and then narrowed to the cells that decide."""
    centre = (box[:2] + box[2:]) / 2 / pixels.shape[1::-1]
    levels, box = _staged(model, pixels, box)
    goal = Goal(number, levels.new_tensor(box), 0.5)

    def confidence(images: Tensor, rows: Tensor, step: int) -> tuple[Tensor, Tensor]:
        return goal.loss(model.candidates(images, goal.box, fast=True))

    sharp = optimise(Ball(levels, K["eps"]), confidence, Momentum(K["eps"] / 4, 10), State(0, levels, []), K["steps"])
    features, gradients = _gradients(model, sharp.variable.round() / 255, layers, number, box)
    guide = Guide(features, {}, (levels.shape[2], levels.shape[3]), box, tuple(centre))
    weights = {}
    for layer, gradient in gradients.items():
        cells = gradient.norm(dim=0, keepdim=True)
        weights[layer] = (_weights(features[layer], gradient, mode) + 1e-12) ** K.get("pw", 1)
        weights[layer] = (weights[layer] / weights[layer].mean() + K["floor"]) * cells ** K["focus"]
    return _checked(replace(guide, weights=weights))
