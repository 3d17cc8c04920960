"""Steps on windows in ONNX Runtime: on a CPU, torch spends longer between a small network's kernels than in them."""

import functools
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from advtools.models import adjoint
from advtools.models.blocked import arranged
from advtools.models.predictor import Maps
from advtools.models.session import Session
from advtools.models.surroundings import Surroundings, cut, during


@dataclass(frozen=True)
class Passes:
    """The two of `adjoint.graphs`."""

    forward: Session
    backward: Session

    @staticmethod
    @functools.lru_cache(maxsize=2)  # an export's name changes with its contents
    def of(body: Path | None, threads: int = 0) -> "Passes | None":
        """None where the steps have to stay in torch."""
        with suppress(adjoint.Unsupported):
            if body:
                return Passes(*(Session(graph, "cpu", threads) for graph in adjoint.graphs(onnx.load(body))))
        return None


class _Features(torch.autograd.Function):
    """One window at a time, so that a window whose loss is left out costs no backward pass."""

    @staticmethod
    def forward(context: Any, canvas: Tensor, passes: Passes, rings: Sequence[Sequence[np.ndarray]]) -> Any:
        windows, levels = canvas.detach().permute(0, 2, 3, 1).numpy()[:, None], int(passes.forward.metadata["levels"])
        outputs = [passes.forward(window, *own) for window, own in zip(windows, rings)]
        context.passes, context.kept, context.shape = passes, [own[levels:] for own in outputs], canvas.shape
        stacked = (np.concatenate([own[level] for own in outputs]) for level in range(levels))
        return tuple(torch.from_numpy(level).permute(0, 3, 1, 2) for level in stacked)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        result = torch.empty(context.shape, memory_format=torch.channels_last)
        levels = [gradient.permute(0, 2, 3, 1).contiguous().numpy()[:, None] for gradient in gradients]
        for pixels, kept, *own in zip(result.permute(0, 2, 3, 1).numpy(), context.kept, *levels):
            pixels[:] = context.passes.backward(*own, *kept)[0].reshape(pixels.shape) if any(map(np.any, own)) else 0
        del context.kept
        return result, None, None


class Delegated(Surroundings):
    """Surroundings in which the network's whole body is left to its `Passes`."""

    def __init__(self, maps: Sequence[Maps], windows: Sequence[Sequence[int]], passes: Passes) -> None:
        super().__init__(maps, windows)
        self.passes, layers = passes, json.loads(passes.forward.metadata["surrounded"])
        self.rings = [
            [_ring(whole, window, *layer) for whole, layer in zip(own, layers, strict=True)]
            for own, window in self.rows
        ]

    def around(self, rows: Tensor) -> AbstractContextManager[None]:
        rings = [self.rings[row] for row in rows.tolist()]
        return during("body", lambda canvas: _Features.apply(canvas, self.passes, rings))


def _ring(whole: np.ndarray, window: Sequence[int], stride: int, reach: int, pools: bool) -> np.ndarray:
    ring = cut(whole, window, stride, reach, pools).numpy()
    ring[..., reach:-reach, reach:-reach] = 0
    return arranged(ring)
