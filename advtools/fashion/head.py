"""The default clothes parser's network: a small head on frozen DINOv2 features."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BACKBONE = "facebook/dinov2-small"
WEIGHTS = Path(__file__).with_name("head.safetensors")
PATCH = 14
LAYERS = (6, 9, 12)
BACKGROUND, CLOTHES, SKIN, HAIR, ACCESSORY = range(5)


def tokens(backbone: nn.Module, images: Tensor) -> Tensor:
    """Patch features [B, 1152, H/14, W/14] of RGB images in [0, 1] whose sides divide by 14."""
    mean, std = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    states = backbone((images - mean) / std, output_hidden_states=True).hidden_states
    joined = torch.cat([F.layer_norm(states[i][:, 1:], states[i].shape[-1:]) for i in LAYERS], -1)
    return joined.unflatten(1, (images.shape[2] // PATCH, -1)).permute(0, 3, 1, 2)


def _block(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class Head(nn.Module):
    """Labels at four times the patch grid; the photo's own edges sharpen the outline."""

    def __init__(self) -> None:
        super().__init__()
        self.coarse = nn.Sequential(
            nn.Dropout2d(0.1),
            _block(1152, 160, 1),
            _block(160, 128, 3),
            nn.Conv2d(128, 16 * 16, 1),
            nn.PixelShuffle(4),
        )
        self.edges = _block(3, 16, 3)
        self.fine = nn.Sequential(_block(32, 32, 3), _block(32, 16, 3))
        self.classify = nn.Conv2d(16, 5, 1)

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        coarse = self.coarse(features)
        edges = self.edges(F.interpolate(images, coarse.shape[2:], mode="area") - 0.5)
        return self.classify(coarse + self.fine(torch.cat([coarse, edges], 1)))
