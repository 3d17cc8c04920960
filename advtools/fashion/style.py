"""The style network, and the Gram matrices by which textures are compared."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from advtools.errors import InputError, reason
from advtools.models import hub
from advtools.models.contract import normalised
from advtools.models.fuse import fuse_norms
from advtools.models.load import has_bfloat16
from advtools.settings import Preset

DEFAULTS = {"tuned": "timm/resnet18.a1_in1k", "paper": "timm/vgg19.tv_in1k"}
_VGG_STYLE, _VGG_CONTENT = (1, 6, 11, 20, 29), 22  # the ReLUs after conv1_1 to conv5_1, and after conv4_2
SMALLEST = 32  # images are padded to this side, so that no layer is left empty


class StyleNet:
    """A timm backbone. Under the tuned preset only its three shallowest levels run: they carry the texture."""

    def __init__(self, name: str, preset: Preset, device: torch.device) -> None:
        import timm

        folder, self.name = hub.snapshot(name), name
        self.sha256, self.levels = hub.folder_digest(folder), 5 if preset == "paper" else 3
        self.fast = preset == "tuned" and has_bfloat16(device)
        try:
            net: Any = timm.create_model(f"local-dir:{folder}", pretrained=True)
            self.statistics = (net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
            self.vgg = net.pretrained_cfg["architecture"] == "vgg19"
            self.levels = min(self.levels, len(net.feature_info))
            if not self.vgg:
                wanted = {"features_only": True, "out_indices": tuple(range(self.levels))}
                net = timm.create_model(f"local-dir:{folder}", pretrained=True, **wanted)
        except Exception as error:  # a foreign folder fails in many ways
            raise InputError(f"cannot use {name} as a timm style network: {reason(error)}") from error
        self.net = (net.features if self.vgg else net).eval().requires_grad_(False)
        if type(net).__name__ != "VGG" and net.pretrained_cfg["architecture"].startswith("resnet"):
            fuse_norms(self.net)
        self.net.to(device, memory_format=torch.channels_last)

    def __call__(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """The style layers' features, and the content layer's."""
        lacking = [max(0, SMALLEST - side) for side in images.shape[2:]]
        x = normalised(
            F.pad(images, (0, lacking[1], 0, lacking[0]), "replicate") if any(lacking) else images, *self.statistics
        )
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.fast):
            if not self.vgg:
                maps = self.net(x.contiguous(memory_format=torch.channels_last))
                return maps, maps[min(3, len(maps) - 1)]
            every = [x := layer(x) for layer in self.net[: _VGG_STYLE[self.levels - 1] + 1]]
        return [every[i] for i in _VGG_STYLE[: self.levels]], every[min(_VGG_CONTENT, len(every) - 1)]


@functools.lru_cache(maxsize=2)
def load_style_net(name: str | None, preset: Preset, device: torch.device) -> StyleNet:
    return StyleNet(name or DEFAULTS[preset], preset, device)


class _Gram(torch.autograd.Function):
    """Weighted products of the channels of rows [B, N, C]. They are symmetric, which halves the gradient's work."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weighted := rows * weight)
        return weighted.mT @ rows

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.saved_tensors[0] @ (gradients[0] + gradients[0].mT), None


def grams(maps: Sequence[Tensor], mask: Tensor | None = None) -> list[Tensor]:
    """[B, C, C] for each map: the mean product of two channels, over the pixels of `mask` [B, 1, H, W]."""
    matrices = []
    for values in maps:
        weight = (
            torch.ones_like(values[:, :1])
            if mask is None
            else F.adaptive_avg_pool2d(mask, (values.shape[2], values.shape[3]))
        )
        rows = (own.permute(0, 2, 3, 1).flatten(1, 2) for own in (values, weight.to(values.dtype)))
        matrices.append(_Gram.apply(*rows).float() / (weight.float().sum((2, 3))[..., None] + 1e-6))
    return matrices


def transfer_cost(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """The paper's style loss: squared differences of Gram matrices, each layer weighted by 1 / C^2."""
    return torch.stack([(a - b).square().mean((1, 2)) for a, b in zip(first, second)]).sum(0)
