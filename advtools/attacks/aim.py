"""What a fabrication is after, and each method's loss for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from advtools.attacks import context
from advtools.attacks.direct import Goal, Hold
from advtools.attacks.loop import Objective
from advtools.attacks.tfa import FeatureLoss, Guide
from advtools.attacks.view import Scene, View
from advtools.files.images import Shape
from advtools.files.pattern import Placement
from advtools.models.contract import Detector
from advtools.models.detections import Detections, in_fractions
from advtools.settings import DEFAULT_BOX, EOT, Fabrication
from advtools.transforms import corruptions
from advtools.transforms.adaptive import through
from advtools.transforms.corruptions import Corruption

# From one model's canvases and their rows to each one's loss, and whether the goal seems reached.
Term = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
MARGIN = 0.02  # confidence above the threshold, so that other runtimes and other hardware agree


@dataclass(frozen=True)
class Aim:
    settings: Fabrication
    models: Sequence[Detector]
    targets: Sequence[str]  # each model's own name for the class
    guides: Sequence[Guide] = ()  # for TFA, one a model
    statistics: context.Statistics | None = None  # for CAA
    default_box: tuple[float, float, float, float] = DEFAULT_BOX

    @cached_property
    def placement(self) -> Placement:
        """Where the object goes, on photos of any shape."""
        plain = Placement(self.models[0].spec.resize, self.models[0].stride)
        if not self.guides:
            return replace(plain, wanted=self.settings.box or self.default_box)
        guide = self.guides[0]
        if guide.centre is None:
            return replace(plain, wanted=in_fractions(guide.box, guide.canvas).tolist(), on_canvas=True)
        return replace(plain, centre=guide.centre, half=guide.half.tolist())

    def box(self, shape: Shape) -> np.ndarray:
        return self.placement.box(shape)

    @property
    def conditions(self) -> list[Corruption]:
        """The states in which the photo has to fool the models."""
        names = [*self.settings.defences, *[EOT] * self.settings.eot]
        return [corruptions.parse(name) for name in names] or [Corruption()]

    def goal(self, which: int, view: View) -> Goal:
        number = view.model.spec.names.index(self.targets[which])
        return Goal(number, view.boxes(self.box(view.frame.photo)), min(self.settings.conf + MARGIN, 0.999))

    def term(
        self, which: int, view: View, fast: bool, clean: Sequence[Detections] = (), focus: float = Goal.focus
    ) -> Term:
        """The method's loss for one model. `clean` is what `direct` must hold, or the plans that CAA must make true."""
        model, goal, method = view.model, replace(self.goal(which, view), focus=focus), self.settings.method
        if method == "tfa":
            distance, watch = FeatureLoss(self.guides[which], view), self.settings.preset != "paper"

            def features(canvas: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
                # The candidates only say when to stop: no gradient comes from them.
                maps, found = model.run(canvas, distance.layers, candidates=watch, fast=fast)
                return distance(maps), goal.reached(found) if found else torch.zeros_like(rows, dtype=torch.bool)

            return features
        hold = (
            Hold(view, clean, self.box(view.frame.photo), goal, self.settings.conf)
            if clean and method == "direct"
            else None
        )

        def outputs(canvas: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            found = model.candidates(canvas, goal.box, fast)
            if method == "tog":
                return context.tog_loss(found, goal), goal.reached(found)
            if method == "caa":
                return context.plan_loss(found, view, [clean[row] for row in rows.tolist()]), goal.reached(found)
            loss, ready = goal.loss(found)
            if hold:
                damage, intact = hold.loss(found, rows)
                return loss + damage, ready & intact
            return loss, ready

        return outputs

    def objective(self, scene: Scene, terms: Sequence[Term], rngs: Sequence[np.random.Generator]) -> Objective:
        """The sum of the models' terms, under each of the conditions in turn."""
        conditions = self.conditions

        def objective(images: Tensor, rows: Tensor, step: int) -> tuple[Tensor, Tensor]:
            if (condition := conditions[step % len(conditions)]).chain:
                images = through(images, condition, [rngs[row] for row in rows.tolist()])
            losses, ready = zip(
                *(term(view.canvas(images, scene.region), rows) for term, view in zip(terms, scene.views))
            )
            return torch.stack(losses).sum(0), torch.stack(ready).all(0)

        return objective
