"""The baselines that FashionAdv was compared with. As in its paper, they attack the class output, over the whole photo.

FGSM: Goodfellow et al., 2015. BIM: Kurakin et al., 2017. PGD: Madry et al., 2018.
DeepFool: Moosavi-Dezfooli et al., 2016. tAdv and cAdv: Bhattad et al., 2020. ColorFool: Shamsabadi et al., 2020.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advtools.attacks import colour
from advtools.attacks.loop import Space, State, optimise
from advtools.attacks.rules import LBFGS, Adam, DeepFool, Rule, Sign, Trials
from advtools.attacks.spaces import Ball
from advtools.attacks.vanish import Vanish
from advtools.attacks.view import Scene, Victim, as_levels
from advtools.fashion.coloriser import Coloriser
from advtools.fashion.fabrics import tiled
from advtools.fashion.style import StyleNet
from advtools.models.contract import Detector
from advtools.settings import Hiding
from advtools.transforms import corruptions
from advtools.transforms.adaptive import through

STEPS = {"fgsm": 1, "bim": 10, "pgd": 40, "deepfool": 50, "tadv": 42, "colorfool": 1000, "cadv": 500}
GONE = math.log(0.05)  # methods that stop at success do so below the least confidence that AP counts


def cross_layer_grams(maps: Sequence[Tensor]) -> list[Tensor]:
    """tAdv's texture: the mean product of each channel of a level with each of the next."""
    pairs = ((low.float(), F.interpolate(high.float(), low.shape[2:], mode="bilinear")) for low, high in pairwise(maps))
    return [low.flatten(2) @ high.flatten(2).transpose(1, 2) / low[0, 0].numel() for low, high in pairs]


@dataclass(frozen=True)
class Baseline:
    settings: Hiding
    models: Sequence[Detector]
    net: StyleNet | None = None  # tAdv's
    coloriser: Coloriser | None = None  # cAdv's
    regions: Callable[[np.ndarray], Mapping[str, np.ndarray]] | None = None  # ColorFool's

    def __call__(
        self, victim: Victim, fabric: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, int, bool]:
        settings, scene = self.settings, Scene(self.models, victim.work.shape[:2])
        method, steps, clean = settings.method, settings.steps or STEPS[settings.method], scene.crop([victim.work])
        space, start, rule = self._search(victim, clean, steps, rng)
        vanish, texture = Vanish(scene), self._texture(fabric, clean) if method == "tadv" else None
        defences = corruptions.in_turn(settings.defences)

        def objective(images: Tensor, rows: Tensor, step: int) -> tuple[Tensor, Tensor]:
            loss, peak = vanish(through(images, defences[step % len(defences)], [rng]))
            if method == "deepfool":  # the boundary of the likeliest person
                loss = peak - GONE + 0.1
            return loss if texture is None else loss + texture(images), peak < GONE

        bounded = settings.eps is not None  # these run all their steps, and give the last
        check = None if bounded else lambda *_: [True]
        with self.models[0].exact():  # L-BFGS takes differences of gradients, which rounding would swamp
            outcome = optimise(space, objective, rule, State(0, start, []), steps, check, not bounded)
        healthy = vanish.has_gradient(clean / 255) if texture else outcome.gradient[0]
        return scene.paste(victim.work, space.render(outcome.variable, torch.arange(1))[0]), outcome.steps[0], healthy

    def _search(
        self, victim: Victim, clean: Tensor, steps: int, rng: np.random.Generator
    ) -> tuple[Space, Tensor, Rule]:
        method, size, eps = self.settings.method, self.settings.step_size, self.settings.eps or 255
        if self.regions:
            shifts = colour.Shifts(clean, self.regions(victim.work))
            draws = shifts.draws(steps, rng)
            return shifts, torch.zeros_like(draws[:1]), Trials(draws)
        if self.coloriser:
            hints = colour.Hints(clean, self.coloriser)
            return hints, hints.start(rng), Adam(size or 1e-4)
        ball = Ball(clean, eps)
        start = (
            ball.project(clean + clean.new_tensor(rng.uniform(-eps, eps, clean.shape)), torch.arange(1))
            if method == "pgd"
            else clean
        )
        rules = {"deepfool": DeepFool(), "tadv": LBFGS(size or 1)}
        return ball, start, rules.get(method, Sign(size or min(eps, max(1, 1.25 * eps / steps))))

    def _texture(self, fabric: np.ndarray | None, clean: Tensor) -> Callable[[Tensor], Tensor] | None:
        if fabric is None or (net := self.net) is None:
            return None
        source = as_levels([tiled(fabric, (clean.shape[2], clean.shape[3]), len(fabric))], clean.device) / 255
        wanted = cross_layer_grams(net(source)[0])
        # The authors' 250 / C^2 for the texture, against 1e-3 for the class loss.
        weight = self.settings.weights.get("style", 250 / 1e-3)

        def loss(images: Tensor) -> Tensor:
            pairs = zip(cross_layer_grams(net(images)[0]), wanted)
            return weight * torch.stack(
                [(own - other).square().mean((1, 2)) / own.std() / own.shape[1] ** 2 for own, other in pairs]
            ).sum(0)

        return loss
