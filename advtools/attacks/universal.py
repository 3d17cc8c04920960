"""One perturbation for all photos (TFA's Algorithm 2), on the one loop."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advtools import cluster
from advtools.attacks.aim import Aim
from advtools.attacks.lineup import Lineup
from advtools.attacks.loop import Objective, Outcome, State, optimise
from advtools.attacks.rules import Adam, Rule, Sign
from advtools.attacks.spaces import Offsets
from advtools.attacks.view import Scene, Victim, around, as_levels, working_shape
from advtools.files.images import Shape
from advtools.files.pattern import Placement
from advtools.models.detections import Detections, sides, slices
from advtools.settings import TILE_BOX

POOL = 16  # photos decoded at a time; a new pool is drawn after as many steps
CONTEXT = 80  # canvas pixels around the box that are seen, and perturbed


@dataclass(frozen=True)
class _Shared(Rule):
    """Applies a rule to the gradient summed over all processes."""

    rule: Rule

    def start(self, variable: Tensor) -> list[Tensor]:
        return self.rule.start(variable)

    def __call__(
        self, variable: Tensor, gradient: Tensor, loss: Tensor, memory: list[Tensor], step: int, steps: int
    ) -> Tensor:
        return self.rule(variable, cluster.total(gradient), loss, memory, step, steps)


def layout(aim: Aim, stretched: bool) -> tuple[Placement, list[int]]:
    """How the pattern lies on photos, and its height and width.

    Busy parts of a photo drown a faint pattern, and almost every photo has a calm part somewhere. So unless a box
    was asked for, the pattern is one object's worth, repeated all over.
    """
    placement, square = aim.placement, (640, 640)
    scale = placement.scale(square)
    if stretched:
        return placement, (scale * square).round().astype(int).tolist()
    box, tiled = aim.box(square), aim.settings.box is None
    centre = placement.centre or ((box[:2] + box[2:]) / 2 / square).tolist()
    extent = np.ceil((sides(box) * scale + (0 if tiled else 2 * CONTEXT)) / placement.stride) * placement.stride
    return replace(placement, centre=centre, tiled=tiled), extent[::-1].astype(int).tolist()


class Universal:
    """Fits a pattern to photos of these `shapes`, which `photo` decodes by number."""

    def __init__(
        self, aim: Aim, shapes: Sequence[Shape], photo: Callable[[int], np.ndarray], batch: int | None = None
    ) -> None:
        settings = aim.settings
        self.published = settings.preset == "paper" or settings.method in ("tog", "caa", "noise")
        self.aim = aim = aim if self.published else replace(aim, default_box=TILE_BOX)
        self.shapes = [working_shape(shape, aim.models) for shape in shapes]
        self.placement, self.size = layout(aim, stretched=self.published)
        self.photo = functools.lru_cache(POOL)(lambda number: Victim.of(photo(number), aim.models).work)
        self.scene = functools.lru_cache(64)(self._scene)
        if self.published:  # `steps` passes over the photos, one sign step for each
            self.steps, self.batch = (settings.steps or 80) * len(shapes), 1
            self.rule: Rule = Sign(settings.step_size or 1)
        else:
            self.steps, self.batch = settings.steps or 400, batch or 4
            size = settings.step_size or settings.eps / 4
            self.rule = Adam(size, size / 12, (0.9, 0.99))

    def _scene(self, shape: Shape) -> tuple[Scene, list, Tensor, Tensor]:
        aim = self.aim
        scene = Scene(aim.models, shape, None if self.published else around(aim.box(shape), CONTEXT))
        terms = []
        for which, view in enumerate(scene.views):
            plans = []
            if aim.statistics:  # with no one photo to relabel, every helper is a new object
                wanted = (aim.targets[which], aim.box(shape), shape, view.model.spec.names)
                plans = aim.statistics.plans(Detections(), *wanted, np.random.default_rng(aim.settings.seed))[-1:]
            terms.append(aim.term(which, [view] * self.batch, not self.published, plans * self.batch))
        rows, columns = self.placement.indices(shape, self.size)
        down, across = slices(scene.region)
        return (
            scene,
            terms,
            torch.from_numpy(rows[down]).to(scene.device),
            torch.from_numpy(columns[across]).to(scene.device),
        )

    def _draw(self, step: int) -> tuple[Shape, list[np.ndarray], list[np.random.Generator]]:
        """This process's share of a step's victims. They depend on the seed and the step alone."""
        seed, count = self.aim.settings.seed, len(self.shapes)
        rngs = [np.random.default_rng([seed, step, i]) for i in range(self.batch)][cluster.rank() :: cluster.size()]
        if self.published:
            return self.shapes[step % count], [self.photo(step % count) for _ in rngs], rngs
        shape = self.shapes[np.random.default_rng([seed, step, self.batch]).integers(count)]
        pool = np.random.default_rng([seed, step // POOL, self.batch + 1]).choice(
            count, min(POOL, count), replace=False
        )
        return shape, [_augmented(self.photo(rng.choice(pool)), self.scene(shape)[0], rng) for rng in rngs], rngs

    def _objective(self) -> Objective:
        def objective(pattern: Tensor, rows: Tensor, step: int) -> tuple[Tensor, Tensor]:
            shape, victims, rngs = self._draw(step)
            if not victims:
                return pattern.flatten(1).sum(1) * 0, rows.bool()
            scene, terms, down, across = self.scene(shape)
            laid = F.pad(pattern, [1] * 4).index_select(3, across).index_select(2, down)
            images = (as_levels(victims, scene.device) / 255 + laid).clamp(0, 1)
            loss, _ = self.aim.objective(Lineup([scene] * len(victims)), terms, rngs)(
                images, torch.arange(len(victims), device=scene.device), step
            )
            return loss.sum()[None], rows.bool()

        return objective

    def fit(self, state: State | None, after_step: Callable[[State], None] | None = None) -> Outcome:
        start = torch.zeros(1, 3, *self.size, device=self.aim.models[0].device)
        space, state = Offsets(self.aim.settings.eps), state or State(0, start, [])
        return optimise(
            space, self._objective(), _Shared(self.rule), state, self.steps, keep_best=False, after_step=after_step
        )


def _augmented(photo: np.ndarray, scene: Scene, rng: np.random.Generator) -> np.ndarray:
    """Any part of a photo, zoomed, mirrored and tinted at random, to fill the scene's region."""
    size, source = sides(scene.region), np.array(photo.shape[1::-1])
    span = size * max(photo.shape) / max(scene.shape) * rng.uniform(0.75, 1.5)
    span = np.maximum(span * min(1, (source / span).min()), 1).astype(int)
    corner = rng.integers(0, source - span + 1)
    part = cv2.resize(photo[slices(np.r_[corner, corner + span])], size.tolist())
    gain = rng.uniform(0.8, 1.25) * rng.uniform(0.92, 1.08, 3)
    return cv2.transform(cv2.flip(part, 1) if rng.random() < 0.5 else part, np.diag(gain))
