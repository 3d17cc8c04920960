"""What a fabrication is after, and each method's loss for it."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from advtools.attacks import context, rounding
from advtools.attacks.direct import Goal, Hold, Merit
from advtools.attacks.lineup import Lineup
from advtools.attacks.loop import Objective
from advtools.attacks.replay import Term, replayed
from advtools.attacks.tfa import FeatureLoss, Guide
from advtools.attacks.view import View
from advtools.files.images import Shape
from advtools.files.pattern import Placement
from advtools.models.backdrop import Backdrop
from advtools.models.contract import Detector, filled
from advtools.models.detections import Detections, in_fractions
from advtools.models.quick import firming
from advtools.models.surroundings import Surroundings
from advtools.settings import DEFAULT_BOX, EOT, Fabrication
from advtools.transforms import corruptions
from advtools.transforms.adaptive import through
from advtools.transforms.corruptions import Corruption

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
        return corruptions.in_turn([*self.settings.defences, *[EOT] * self.settings.eot])

    @property
    def corrupted(self) -> bool:
        """Whether any of those states alters the photo."""
        return bool(self.settings.defences or self.settings.eot)

    @cached_property
    def quick(self) -> bool:
        """Whether windows can be attacked in their true surroundings, and photos of any shape share a batch."""
        return all(model.quick is not None for model in self.models)

    def term(
        self,
        which: int,
        views: Sequence[View],
        fast: bool,
        clean: Sequence[Detections] = (),
        merit: Merit = Goal.merit,
        surroundings: Surroundings | Backdrop | None = None,
    ) -> Term:
        """The method's loss for one model, given its view of each row.

        `clean` is what `direct` must hold, or the plans that CAA must make true.
        """
        model, method, conf = self.models[which], self.settings.method, self.settings.conf
        by_view = {view: self.box(view.frame.photo) for view in set(views)}
        wanted = [by_view[view] for view in views]
        pairs = [view.moved(np.array([box, [0, 0, *view.frame.photo[::-1]]])) for view, box in zip(views, wanted)]
        boxes, photos = torch.from_numpy(np.array(pairs, np.float32)).to(model.device).split(1, 1)
        number = model.spec.names.index(self.targets[which])
        distance = FeatureLoss(self.guides[which], views) if method == "tfa" else None
        hold = Hold(views, clean, wanted, conf) if clean and method == "direct" else None
        seated = None
        if seat := merit.seat:
            points = torch.lerp(boxes[:, 0, :2], boxes[:, 0, 2:], 0.5 + boxes.new_tensor(seat.lean or (0, 0)))
            # A finer level's cells lie closer together.
            most = merit.sharing << seat.level if seat.lean and not merit.roams else None
            seated = model.level_candidates(views[0].size, seat.level, points)[:, :most]

        def losses(canvas: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            seats = None if seated is None else seated[rows]
            goal = Goal(number, boxes[rows], min(conf + MARGIN, 0.999), merit, photos[rows], seats)
            if distance:  # the candidates only say when to stop: no gradient comes from them
                maps, seen = model.run(canvas, distance.layers, self.settings.preset != "paper", goal.box[:, 0], fast)
                return distance(maps, rows), goal.reached(seen) if seen else torch.zeros_like(rows, dtype=torch.bool)
            found = model.candidates(canvas, None if merit.seat else goal.box[:, 0], fast)
            if method == "tog":
                return context.tog_loss(found, goal), goal.reached(found)
            if method == "caa":
                own = rows.tolist()
                return context.plan_loss(found, [views[i] for i in own], [clean[i] for i in own]), goal.reached(found)
            return hold.loss(goal.shortlist(found), rows, goal) if hold else goal.loss(goal.shortlist(found))

        def surrounded(canvas: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            with surroundings.around(rows) if surroundings else nullcontext():
                return losses(canvas, rows)

        step = replayed(surrounded) if model.quick is not None and method != "caa" else surrounded

        def term(canvas: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            loss, ready = step(filled(canvas, model), filled(rows, model))
            return loss[: len(rows)], ready[: len(rows)]

        return term

    def objective(
        self,
        lineup: Lineup,
        terms: Sequence[Term],
        rngs: Sequence[np.random.Generator],
        firms: int = 0,
        ends: Sequence[rounding.Ends] = (),
    ) -> Objective:
        """The sum of the models' terms, under each of the conditions in turn. Its slopes turn true in `firms` steps.

        Given each row's `ends`, it takes whole photos through the real resizing.
        """
        conditions, truth = self.conditions, torch.zeros((), device=lineup.device)  # a tensor, for CUDA graphs to read

        def canvas(view: View, region: np.ndarray, own: list[int], images: Tensor) -> Tensor:
            if ends and rounding.rounds(view):
                return rounding.real_canvas(view, images, [ends[row] for row in own])
            return view.canvas(images, region)

        def objective(images: Tensor, rows: Tensor, step: int) -> tuple[Tensor, Tensor]:
            numbers = range(len(rows)) if len(rows) == len(rngs) else rows.tolist()
            seen = [
                (scene, own, through(part, conditions[step % len(conditions)], [rngs[row] for row in own]))
                for scene, own, part in lineup.split(images, numbers)
            ]
            results = []
            for which, term in enumerate(terms):
                canvases = [canvas(scene.views[which], scene.region, own, part) for scene, own, part in seen]
                if len(canvases) > 1:  # a mix of layouts would make the batch channels-first
                    canvases = [torch.cat([own.permute(0, 2, 3, 1) for own in canvases]).permute(0, 3, 1, 2)]
                with firming(truth.fill_(min(1, 0.2 + 0.8 * step / firms))) if firms else nullcontext():
                    results.append(term(canvases[0], rows))
            losses, ready = zip(*results)
            return torch.stack(losses).sum(0), torch.stack(ready).all(0)

        return objective
