"""Fold frozen batch norms into the convolutions before them."""

from itertools import pairwise
from typing import Any

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights


def fuse_norms(backbone: nn.Module) -> None:
    """For networks that call their layers in the order they declare them, as ResNets and MobileNets do."""
    for parent in list(backbone.modules()):
        children: list[tuple[str, Any]] = list(parent.named_children())
        for (_, conv), (name, norm) in pairwise(children):
            if type(conv) is nn.Conv2d and type(norm).__name__.endswith("BatchNorm2d"):
                statistics = (norm.running_mean, norm.running_var, getattr(norm, "eps", 1e-5))
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, conv.bias, *statistics, norm.weight, norm.bias
                )
                setattr(parent, name, nn.Identity())
