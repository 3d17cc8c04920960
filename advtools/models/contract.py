"""The one contract between models and attacks. An adapter gives a `Spec` and a `forward`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advtools.errors import InputError
from advtools.models import backdrop
from advtools.models.detections import slices
from advtools.models.predictor import Predictor
from advtools.models.quick import smoothed
from advtools.models.spec import PAD, Spec
from advtools.models.surroundings import inputs_of

MASK_SIDE = 14


@dataclass(frozen=True)
class Candidates:
    """Differentiable predictions before NMS, in canvas pixels. Confidence is sigmoid(logit) times objectness."""

    boxes: Tensor  # [B, N, 4] x0, y0, x1, y1
    logits: Tensor  # [B, N, C] each class against everything else
    objectness: Tensor | None = None  # [B, N] logit that multiplies the confidence
    proposal: Tensor | None = None  # [B, N] logit that decides whether a two-stage model looks here at all
    coefficients: Tensor | None = None  # [B, N, P]
    prototypes: Callable[[], Tensor] | None = None  # [B, P, h, w]; computed only if asked for
    masks: Callable[[Tensor], Tensor] | None = None  # rows [B, K] to mask logits across each box, [B, K, h, w]

    def take(self, rows: Tensor | slice) -> "Candidates":
        """The candidates at `rows` [B, K], in full precision and without masks."""
        parts = (self.boxes, self.logits, self.objectness, self.proposal)
        return Candidates(*(None if part is None else pick(part, rows).float() for part in parts))  # type: ignore[arg-type]

    def log_conf(self, number: int | None = None) -> Tensor:
        """[B, N] log-confidence of one class, or of each candidate's best."""
        logits = self.logits.amax(-1) if number is None else self.logits[..., number]
        conf = F.logsigmoid(logits.float())
        return conf if self.objectness is None else conf + F.logsigmoid(self.objectness.float())


def pick(values: Tensor, rows: Tensor | slice) -> Tensor:
    """values[b, rows[b, k]] for values [B, N, ...]."""
    if isinstance(rows, slice):
        return values[:, rows]
    return values[torch.arange(len(rows), device=rows.device)[:, None], rows]


def against_the_rest(logits: Tensor) -> Tensor:
    """Softmax logits as one-against-the-rest logits: their sigmoid is the softmax."""
    logits = logits.float()
    best, place = logits.max(-1, keepdim=True)
    others = logits.scatter(-1, place, -1e4).logsumexp(-1, keepdim=True)
    log_p = logits.log_softmax(-1)
    # 1 - p loses all its digits only for the best class, which is therefore worked out apart.
    return (log_p - torch.log1p(-log_p.exp().clamp(max=0.9))).scatter(-1, place, best - others)


def corners(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def normalised(canvas: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    centre, spread = _constants((tuple(mean), tuple(std)), canvas.device)
    return (canvas - centre) / spread


@functools.cache
def _constants(values: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)[..., None, None]


class _DeepEnough(Exception):
    """Ends a forward pass once every layer that was asked for has been seen."""


class Detector(nn.Module):
    spec: Spec
    layers: tuple[str, ...] = ()  # TFA's default feature layers
    local: bool = False  # whether a crop of the canvas, cut at multiples of `stride`, is seen much as in the whole
    stride: int = 32
    fast: bool = False  # whether gradient passes may use bfloat16

    def forward(self, canvas: Tensor, near: Tensor | None = None) -> Candidates:
        """Candidates for RGB canvases [B, 3, H, W] in [0, 1].

        `near` is the box that an attack wants, [4] or [B, 4]. A two-stage model adds candidates there, and a `quick`
        one may leave out unlikely ones elsewhere.
        """
        raise NotImplementedError

    def named_layers(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.named_modules() if name}

    def as_map(self, output: Any, canvas: Tensor) -> Tensor:
        """A layer's output as a feature map [B, C, h, w]."""
        if not isinstance(output, Tensor) or output.ndim != 4:
            raise InputError("that layer gives no feature map; choose a convolutional one")
        return output

    def from_map(self, features: Tensor, output: Tensor) -> Tensor:
        """What the next layer gets, made from the map so that gradients pass through it."""
        return features.clone()  # the next layer may work in place

    def select(self, canvas: Tensor, conf: Tensor) -> tuple[Tensor, ...]:
        """The `Graph` that is scored, for one canvas."""
        found = self(canvas)
        rows, *outputs = self._confident(found, conf)
        if found.coefficients is None or found.prototypes is None:
            return tuple(outputs)
        return (*outputs, found.coefficients[0][rows], found.prototypes()[0])

    def exported(self, canvas: Tensor, conf: Tensor) -> tuple[Tensor, ...]:
        """`select`, as it is traced for ONNX."""
        return self.select(canvas, conf)

    def select_all(self, canvases: Tensor, conf: Tensor) -> list[list[np.ndarray]]:
        """The boxes, scores and classes of `select`, for each of a batch."""
        found = self(filled(canvases, self))
        rows, *outputs = (output.cpu().numpy() for output in self._confident(found, conf))
        ends = np.searchsorted(rows, np.arange(len(canvases) + 1) * found.boxes.shape[1])
        return [[output[first:last] for output in outputs] for first, last in pairwise(ends)]

    def _confident(self, found: Candidates, conf: Tensor) -> tuple[Tensor, ...]:
        """Rows, counted through the batch, with their boxes, scores and classes."""
        logits = found.logits.flatten(0, 1)
        if self.spec.multi_label:
            scores = logits.sigmoid()
            rows, classes = torch.nonzero(scores > conf).unbind(1)
            scores = scores[rows, classes]
        else:
            # A confidence is at most its objectness, which rules out most candidates cheaply.
            bound = logits.amax(-1) if found.objectness is None else found.objectness.flatten()
            rows = torch.nonzero(bound.sigmoid() > conf)[:, 0]
            best, classes = logits[rows].max(1)
            scores = best.sigmoid() if found.objectness is None else best.sigmoid() * bound[rows].sigmoid()
        return rows, found.boxes.flatten(0, 1)[rows], scores, classes

    def canvases(self, photos: Sequence[np.ndarray]) -> Tensor:
        """The network's input for 8-bit photos whose canvases are of one shape. It is put together on the device."""
        resize, device = self.spec.resize, self.device
        frames = [resize.frame(photo.shape[:2]) for photo in photos]
        batch = torch.full((len(photos), *frames[0].canvas, 3), float(PAD), device=device)
        for canvas, photo, frame in zip(batch, photos, frames):
            pixels = np.require(resize.scaled(photo, frame.content), requirements=["C", "W"])
            canvas[slices(frame.box)] = torch.from_numpy(pixels).to(device)
        return batch.permute(0, 3, 1, 2).div_(255)

    @functools.cached_property
    def small(self) -> bool:
        """Whether a step is so short that its fixed costs matter."""
        return self.local and sum(values.numel() for values in self.parameters()) < 15e6

    @functools.cached_property
    def quick(self) -> Any:
        """A copy that `quick.rebuild` has been through, for the passes that may be `fast`; or None."""
        return None

    def surrounded(self) -> list[nn.Module]:
        """The layers that, in the `quick` copy, see the whole photo's features beyond the edge of a window."""
        return []

    def level_candidates(self, size: Sequence[int], level: int, points: Tensor) -> Tensor:
        """For a model with a `quick` copy, on a canvas of this width and height.

        The candidates of one level, 0 being the coarsest, counted back from the last: nearest each point [B, 2] first.
        """
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), torch.empty(0)).device

    def precision(self, fast: bool = True) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=fast and self.fast)

    def run(
        self,
        canvas: Tensor,
        layers: Sequence[str] = (),
        candidates: bool = True,
        near: Tensor | None = None,
        fast: bool = False,
    ) -> tuple[dict[str, Tensor], Candidates | None]:
        """Feature maps and candidates. Without `candidates` the pass stops at the deepest of `layers`."""
        if fast and self.quick is not None:
            return self.quick.run(canvas, layers, candidates, near, fast)
        features: dict[str, Tensor] = {}
        caller = threading.get_ident()

        def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> Any:
            if threading.get_ident() != caller:  # another batch's pass through the same model
                return None
            features[name] = self.as_map(output, canvas)
            if not candidates and len(features) == len(layers):
                raise _DeepEnough
            return self.from_map(features[name], output)

        found = None
        with contextlib.ExitStack() as stack, contextlib.suppress(_DeepEnough), self.precision(fast):
            for name in layers:
                stack.enter_context(self.layer(name).register_forward_hook(functools.partial(keep, name)))
            # A compiled model is called through `__call__`, and would see neither hooks nor ramps.
            found = (self.forward if layers or smoothed() or backdrop.in_use() else self)(
                canvas.contiguous(memory_format=torch.channels_last), near
            )
        if missing := set(layers) - set(features):
            raise InputError(f"the layer '{missing.pop()}' takes no part in a prediction")
        if found is not None and found.prototypes is not None:
            found = replace(found, masks=functools.partial(_sampled_masks, found, canvas.shape[2:]))
        if found is not None and found.masks is not None:
            found = replace(found, masks=self.precision(fast)(found.masks))
        return features, found

    def candidates(self, canvas: Tensor, near: Tensor | None = None, fast: bool = False) -> Candidates:
        found = self.run(canvas, near=near, fast=fast)[1]
        assert found is not None
        return found

    def layer(self, name: str) -> nn.Module:
        if name not in self._named:
            listed = [
                known for known in self._named if known.count(".") <= max(n.count(".") for n in self.layers or [""])
            ]
            raise InputError(f"the model has no layer '{name}'; some that it has: {', '.join(listed[:40])}")
        return self._named[name]

    @functools.cached_property
    def _named(self) -> dict[str, nn.Module]:
        return self.named_layers()

    def predictor(self, maps: bool = False) -> Predictor:
        layers = self.surrounded() if maps else []

        @torch.no_grad()
        @self.exact()
        def graph(canvas: np.ndarray, conf: float) -> list[Any]:
            tensor = torch.from_numpy(canvas).to(self.device, memory_format=torch.channels_last)
            with inputs_of(layers) as seen:
                outputs = self.select(tensor, tensor.new_tensor(conf))
            return [*(output.cpu().numpy() for output in outputs), *[[own[0] for own in seen]] * maps]

        @torch.no_grad()
        @self.exact()
        def batch(photos: Sequence[np.ndarray], conf: float) -> list[list[Any]]:
            with inputs_of(layers) as seen:
                found = self.select_all(canvases := self.canvases(photos), canvases.new_tensor(conf))
            return [[*outputs, own] for outputs, *own in zip(found, *seen)]

        on_gpu = self.device.type == "cuda"
        return Predictor(self.spec, graph, f"torch {self.device.type}", batch if on_gpu else None, maps)

    @contextlib.contextmanager
    def exact(self) -> Iterator[None]:
        """cuDNN would round a float32 convolution's inputs to ten bits."""
        on_gpu = self.device.type == "cuda"
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if on_gpu else contextlib.nullcontext():
            yield


def filled(batch: Tensor, model: Detector) -> Tensor:
    """The batch, with its first row repeated up to one of a few sizes: cuDNN plans anew for each size that it meets."""
    count = len(batch)
    if model.device.type != "cuda" or count == 1:
        return batch
    spare = max(16 * model.small, 1 << (count - 1).bit_length()) - count
    if not spare:
        return batch
    more = batch[:1].detach().expand(spare, *batch.shape[1:])
    return torch.cat([batch, more.contiguous(memory_format=torch.channels_last) if batch.ndim == 4 else more])


def _sampled_masks(found: Candidates, canvas: Sequence[int], rows: Tensor) -> Tensor:
    assert found.prototypes is not None and found.coefficients is not None
    boxes = pick(found.boxes, rows).detach()
    steps = (torch.arange(MASK_SIDE, device=boxes.device) + 0.5) / MASK_SIDE
    xs, ys = (torch.lerp(boxes[..., i, None], boxes[..., i + 2, None], steps) / canvas[1 - i] * 2 - 1 for i in (0, 1))
    grid = torch.stack(torch.broadcast_tensors(xs[..., None, :], ys[..., None]), -1).flatten(2, 3)
    sampled = F.grid_sample(found.prototypes().float(), grid, align_corners=False, padding_mode="border")
    logits = (sampled * pick(found.coefficients, rows).transpose(1, 2)[..., None]).sum(1)
    return logits.unflatten(2, (MASK_SIDE, MASK_SIDE))
