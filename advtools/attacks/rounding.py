"""Steps through a model's real resizing, which rounds to 8 bits.

At a budget of a level or two, it matters which way each canvas pixel is rounded. So a photo's pixel gets as its slope
what the canvas really does when that pixel alone goes from its lowest allowed value to its highest.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advtools.attacks.view import View, as_bytes
from advtools.models.detections import slices

type Ends = tuple[np.ndarray, np.ndarray]  # of a photo: the lowest and the highest that each 8-bit value may be


def _sources(canvas: int, photo: int, parity: int) -> Tensor:
    """Along one side, each canvas pixel blends two neighbours of the photo: the even one of them, or the odd."""
    first = ((torch.arange(canvas) + 0.5) * photo / canvas - 0.5).floor().long()
    return (first + (first + parity) % 2).clamp(0, photo - 1)


def _secants(view: View, pixels: np.ndarray, ends: Ends, gradient: Tensor) -> Tensor:
    """[h, w, 3], from the gradient on the photo's part of the canvas. A quarter of the pixels are tried at once."""
    (height, width), (rows, columns) = view.frame.content, view.frame.photo
    total = gradient.new_zeros(pixels.shape)
    for row, column in product((0, 1), repeat=2):
        tried, canvases = pixels.copy(), []
        for end in ends:
            tried[row::2, column::2] = end[row::2, column::2]
            canvases.append(view.model.spec.resize.scaled(tried, (height, width)))
        gains = gradient * torch.from_numpy(canvases[1] - canvases[0])
        by_row = gains.new_zeros(rows, width, 3).index_add_(0, _sources(height, rows, row), gains)
        total.index_add_(1, _sources(width, columns, column), by_row)
    return total / torch.from_numpy(ends[1] - ends[0])


class _Resized(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, view: View, ends: Sequence[Ends]) -> Tensor:
        photos = list(as_bytes(images))
        context.kept = view, photos, ends
        return view.model.canvases(photos)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        view, photos, ends = context.kept
        slopes = [
            _secants(view, pixels, own, gradient[slices(view.frame.box)])
            for pixels, own, gradient in zip(photos, ends, gradients[0].cpu().permute(0, 2, 3, 1))
        ]
        return torch.stack(slopes).to(gradients[0].device).permute(0, 3, 1, 2), None, None


def rounds(view: View) -> bool:
    return view.resized and view.model.spec.resize.method == "bytes"


def real_canvas(view: View, images: Tensor, ends: Sequence[Ends]) -> Tensor:
    """`View.canvas` for whole photos, where the view `rounds`."""
    return _Resized.apply(images, view, ends)
