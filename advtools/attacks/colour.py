"""The two recolouring baselines' search spaces.

ColorFool: Shamsabadi et al., CVPR 2020. cAdv: Bhattad et al., "Unrestricted Adversarial Examples via Semantic
Manipulation", ICLR 2020.
"""

from collections.abc import Mapping

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from kornia.color import lab_to_rgb, rgb_to_lab
from torch import Tensor

from advtools.attacks.spaces import rounded
from advtools.fashion.coloriser import Coloriser

# ADE20K's names for the regions whose colours people notice.
REGIONS = {
    "person": ("person",),
    "sky": ("sky",),
    "grass": ("grass",),
    "water": ("water", "sea", "river", "swimming pool", "waterfall", "lake"),
}


def _rgb(lightness: Tensor, colour: Tensor) -> Tensor:
    return rounded(lab_to_rgb(torch.cat([lightness, colour.clamp(-127, 127)], 1)) * 255)


class Shifts:
    """ColorFool: one flat shift of CIELAB's a and b for each region, kept natural in the sensitive ones."""

    def __init__(self, clean: Tensor, regions: Mapping[str, np.ndarray]) -> None:
        self.lab, self.regions = (
            rgb_to_lab(clean / 255),
            {name: mask for name, mask in regions.items() if name != "person" and mask.any()},
        )
        sensitive = sum((mask.astype(np.float32) for mask in regions.values()), np.zeros(clean.shape[2:], np.float32))
        other = 1 - cv2.blur(sensitive, (10, 10)).clip(max=1)
        self.weights = clean.new_tensor(np.stack([other, *self.regions.values()]))

    def draws(self, count: int, rng: np.random.Generator) -> Tensor:
        """[count, regions, 2] shifts, whose reach grows from trial to trial."""
        bounds = [[[-127, -127], [127, 127]]]
        for name, mask in self.regions.items():
            colours = self.lab[0, 1:].cpu().numpy()[:, mask]
            low, high = -127 - colours.min(1), -np.minimum(colours.max(1), 0)
            if name == "grass":
                low[1], high[1] = -max(colours[1].min(), 0), 127 - colours[1].max()
            bounds.append([low, high])
        low, high = np.array(bounds).swapaxes(0, 1)
        reach = np.arange(1, count + 1)[:, None, None] / count
        return self.lab.new_tensor(reach * (low + (high - low) * rng.random((count, *low.shape))))

    def render(self, variable: Tensor, rows: Tensor) -> Tensor:
        return _rgb(self.lab[:, :1], self.lab[:, 1:] + torch.einsum("brc,rhw->bchw", variable, self.weights))

    def project(self, variable: Tensor, rows: Tensor) -> Tensor:
        return variable


class Hints:
    """cAdv: the variable is a colourisation network's two hint channels and its hint mask, at 224 x 224."""

    SIDE = 224

    def __init__(self, clean: Tensor, net: Coloriser) -> None:
        self.net, self.lab = net, rgb_to_lab(clean / 255)
        small = F.interpolate(self.lab, (self.SIDE, self.SIDE), mode="area")
        self.grey, self.colours = (small[:, :1] - 50) / 100, small[:, 1:] / 110

    def start(self, rng: np.random.Generator) -> Tensor:
        """True colours at 50 pixels of the four of eight colour clusters that the network is surest of."""
        hints = torch.cat([torch.zeros_like(self.colours), torch.full_like(self.grey, -0.5)], 1)
        logits = self.net(torch.cat([self.grey, hints], 1))[1]
        entropy = (
            F.interpolate(-(logits.softmax(1) * logits.log_softmax(1)).sum(1, keepdim=True), scale_factor=4)
            .flatten()
            .cpu()
            .numpy()
        )
        smooth = cv2.GaussianBlur(self.colours[0].permute(1, 2, 0).contiguous().cpu().numpy(), (0, 0), 3).reshape(-1, 2)
        cv2.setRNGSeed(int(rng.integers(1 << 31)))
        clusters = cv2.kmeans(smooth, 8, None, (cv2.TERM_CRITERIA_MAX_ITER, 20, 0), 1, cv2.KMEANS_PP_CENTERS)[1][:, 0]
        surest = sorted(np.unique(clusters), key=lambda cluster: entropy[clusters == cluster].mean())[:4]
        chosen = rng.choice(np.flatnonzero(np.isin(clusters, surest)), 50)
        rows, columns = (chosen // self.SIDE).tolist(), (chosen % self.SIDE).tolist()
        hints[0, :2, rows, columns], hints[0, 2, rows, columns] = self.colours[0][:, rows, columns], 0.5
        return hints

    def render(self, variable: Tensor, rows: Tensor) -> Tensor:
        colours = self.net(torch.cat([self.grey, variable], 1))[0] * 110
        return _rgb(self.lab[:, :1], F.interpolate(colours, self.lab.shape[2:], mode="bilinear"))

    def project(self, variable: Tensor, rows: Tensor) -> Tensor:
        return torch.cat([variable[:, :2].clamp(-1, 1), variable[:, 2:].clamp(-0.5, 0.5)], 1)
