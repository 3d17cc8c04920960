"""FashionAdv: hide people by retexturing their clothes.

Treu et al., "Fashion-Guided Adversarial Attack on Person Segmentation", CVPR Workshops 2021.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advtools.attacks.loop import Space, State, optimise
from advtools.attacks.rules import Adam
from advtools.attacks.spaces import Ball, rounded
from advtools.attacks.vanish import Vanish
from advtools.attacks.view import Scene, Victim, as_levels, grown
from advtools.fashion.fabrics import tiled
from advtools.fashion.naturalness import Naturalness
from advtools.fashion.style import StyleNet
from advtools.models.contract import Detector
from advtools.models.detections import area, mask_box, slices
from advtools.settings import Hiding
from advtools.transforms import corruptions
from advtools.transforms.adaptive import through
from advtools.transforms.eot import transformed

# The paper's alpha = 0.2 times lambda1 = 0.75, lambda2 = 1e-6 and beta = 5e3.
PAPER_WEIGHTS = {"class": 1.0, "mask": 1.0, "ssim": 0.15, "tv": 2e-7, "content": 1e3, "style": 1e3}
TUNED_WEIGHTS = {"class": 1.0, "mask": 0.0, "ssim": 45.0, "tv": 0.0, "content": 0.0, "style": 1.0}
GRIDS = {1: 0.7, 2: 1.0, 6: 1.0}  # cell size in pixels, and that grid's weight
PRINT_COST = 0.045  # the SSIM that the print alone may take from the whole photo
WELL_HIDDEN = 0.05  # a class loss that is not worth the model's backward pass
STILL_SEEN = 1.0  # the class loss of one person at a confidence of about 0.07
MORE_STEPS, URGENCIES = 30, (4, 16)  # rounds while there is such a person, and the class loss's factor in each


class Cloth:
    """The tuned search space: the fabric laid over the garment's own folds, varied smoothly and in its own colours.

    Free pixels turn into coloured noise whatever the style loss says. Here the variable is a few grids of
    different fineness, and it moves a pixel only in brightness and along the colours that the fabric has.
    """

    def __init__(self, clean: Tensor, mask: Tensor, start: Tensor, freedom: Tensor, fabric: np.ndarray) -> None:
        self.clean, self.mask, self.start, self.freedom = clean, mask, start, freedom
        spread, axes = np.linalg.eigh(np.cov(fabric.reshape(-1, 3).T) + 1e-3 * np.eye(3))
        basis = (axes * np.sqrt(spread / spread.max())) @ axes.T + 0.05 * np.eye(3) + np.ones((3, 3)) / 6
        self.basis = clean.new_tensor(basis)
        self.grids = [[math.ceil(side / cell) + 1 for side in clean.shape[2:]] for cell in GRIDS]

    def zeros(self) -> Tensor:
        return self.clean.new_zeros(1, sum(math.prod(grid) for grid in self.grids), 3)

    def render(self, variable: Tensor, rows: Tensor) -> Tensor:
        parts = (variable @ self.basis).split([math.prod(grid) for grid in self.grids], 1)
        change = sum(
            F.interpolate(gain * part.unflatten(1, grid).permute(0, 3, 1, 2), self.clean.shape[2:], mode="bilinear")
            for part, grid, gain in zip(parts, self.grids, GRIDS.values())
        )
        return rounded(torch.lerp(self.clean, (self.start + self.freedom * change).clamp(0, 255), self.mask))

    def project(self, variable: Tensor, rows: Tensor) -> Tensor:
        return variable.clamp(-70, 70)


def dressed(photo: np.ndarray, mask: np.ndarray, fabric: np.ndarray, whole: int) -> tuple[np.ndarray, np.ndarray]:
    """The fabric on the clothes, keeping their folds and light; and how freely each pixel may then be changed.

    The larger the clothes, the fainter the print. Its motifs are freer than its ground, so that they stay visible.
    """
    largest = cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:, 4].max()
    cloth = tiled(fabric, photo.shape[:2], int(np.clip(0.9 * np.sqrt(largest), 32, 256))).astype(np.float32)
    ground, grey = np.median(fabric, (0, 1)).astype(np.float32), photo.mean(2, keepdims=True, dtype=np.float32)
    light = np.clip(grey / (grey[mask].mean() + 1e-3), 0, 1.3)
    pattern = (cloth - ground) * np.maximum(light, 0.6)
    # SSIM falls by about v / (v + 58) where a print adds the local variance v.
    variance = (cv2.GaussianBlur(pattern**2, (11, 11), 1.5) - cv2.GaussianBlur(pattern, (11, 11), 1.5) ** 2)[
        mask
    ].mean()
    allowed = min(0.85, PRINT_COST * whole / mask.sum())
    strength = min(1, np.sqrt(58 * allowed / (1 - allowed) / (abs(variance) + 1e-3)))
    tinted = 0.35 * photo + 0.65 * (grey + (ground - ground.mean()) * light)
    ink = np.abs(cloth - ground).mean(2, keepdims=True)
    freedom = 0.3 + 0.7 * np.minimum(1, (ink + 1) / (np.quantile(ink, 0.9) + 1))
    start = np.where(mask[..., None], tinted + strength * pattern, photo).clip(0, 255)
    return start.astype(np.float32), freedom.astype(np.float32)


def _clothed(people: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Who has clothes to change. Trying to hide the others would only spoil everyone else's."""
    return np.array([mask[slices(box)].sum() > 0.003 * area(box) for box in people.round().astype(int)], bool)


@dataclass(frozen=True)
class Fashion:
    settings: Hiding
    models: Sequence[Detector]
    net: StyleNet

    def __call__(
        self,
        victim: Victim,
        mask: np.ndarray,
        fabric: np.ndarray,
        people: Sequence[np.ndarray],
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, int, bool]:
        """The retextured working copy. `mask` and the boxes of the `people` are in its frame."""
        settings, paper, shape = self.settings, self.settings.preset == "paper", victim.work.shape[:2]
        scene, weights = Scene(self.models, shape), (PAPER_WEIGHTS if paper else TUNED_WEIGHTS) | settings.weights
        box = scene.region if paper else grown(mask_box(mask), 10).clip(0, scene.region[[2, 3, 2, 3]])
        whole, crop = scene.crop([victim.work]) / 255, slices(box)
        clean, inside = (as_levels([array[crop]], scene.device) for array in (victim.work, mask[..., None]))
        space: Space
        if paper:
            space, style = Ball(clean, 255 * inside), as_levels([fabric], scene.device)
            start = space.project(clean + clean.new_tensor(rng.uniform(-8, 8, clean.shape)), torch.arange(1))
            steps, rule = settings.steps or 200, Adam(settings.step_size or 0.02 * 255)
        else:
            style, freedom = (
                as_levels([a], scene.device) for a in dressed(victim.work[crop], mask[crop], fabric, mask.size)
            )
            space = Cloth(clean, inside, style, freedom, fabric)
            start, size = space.zeros(), settings.step_size or 4
            steps, rule = settings.steps or 60, Adam(size, size / 5, (0.8, 0.99))
        # Tuned, likeness is to the dressed photo: likeness to the clean one would wipe the print off again.
        natural = Naturalness(
            self.net,
            (clean if paper else style) / 255,
            inside,
            style / 255,
            weights,
            clean[0, 0].numel() / mask.size,
            paper,
        )
        vanish = Vanish(
            scene,
            None if paper else [own[_clothed(own, mask)] for own in people],
            weights["class"],
            weights["mask"],
            fast=not paper,
        )
        defences = corruptions.in_turn(settings.defences)

        def composed(images: Tensor) -> Tensor:
            photo = whole.clone()
            photo[(..., *crop)] = images
            return photo

        def fitted(variable: Tensor, steps: int, urgency: float) -> tuple[Tensor, Tensor]:
            def objective(images: Tensor, rows: Tensor, step: int) -> tuple[Tensor, Tensor]:
                seen = transformed(composed(images), settings.transforms, paper, rng)
                seen = through(seen, defences[step % len(defences)], [rng])
                hiding = vanish(seen)[0]
                if not paper and hiding < WELL_HIDDEN * weights["class"]:
                    hiding = hiding.detach()
                return urgency * hiding + natural(images, step), rows.bool()

            variable = optimise(space, objective, rule, State(0, variable, []), steps, keep_best=False).variable
            return variable, composed(space.render(variable, torch.arange(1)))

        steps *= paper or not vanish.idle  # with nobody to hide, the fabric alone will do
        variable, result = fitted(start, steps, 1)
        for urgency in URGENCIES if steps and not (paper or settings.steps) else ():
            if not vanish(result)[0] > STILL_SEEN * weights["class"]:
                break
            (variable, result), steps = fitted(variable, MORE_STEPS, urgency), steps + MORE_STEPS
        return scene.paste(victim.work, result[0]), steps, vanish.has_gradient(whole)
