"""FashionAdv's naturalness losses. The tuned forms see only the clothes, and suit any style network's scale."""

from collections.abc import Mapping

import torch.nn.functional as F
from pytorch_msssim import ms_ssim, ssim
from torch import Tensor

from advtools.fashion.style import StyleNet, grams, transfer_cost

_MS_SSIM_SIDE = 161  # five scales of an 11-pixel window
STYLE_EVERY = 4  # tuned, the style network runs on one step in so many, and counts for them all


def _padded(images: Tensor, side: int) -> Tensor:
    lacking = [max(0, side - own) for own in images.shape[2:]]
    return F.pad(images, (0, lacking[1], 0, lacking[0])) if any(lacking) else images


def total_variation(images: Tensor) -> Tensor:
    return images.diff(dim=2).abs().sum((1, 2, 3)) + images.diff(dim=3).abs().sum((1, 2, 3))


class Naturalness:
    """`clean` and `mask` are a crop that is the `share` of the photo; `fabric` is the style, in [0, 1]."""

    def __init__(
        self,
        net: StyleNet,
        clean: Tensor,
        mask: Tensor,
        fabric: Tensor,
        weights: Mapping[str, float],
        share: float,
        paper: bool,
    ) -> None:
        self.net, self.clean, self.mask, self.weights, self.share, self.paper = net, clean, mask, weights, share, paper
        self.style = grams(net(fabric)[0], None if paper else mask)
        self.content = net(clean)[1].float() if weights["content"] else None

    def __call__(self, images: Tensor, step: int) -> Tensor:
        terms, period = {}, 1 if self.paper else STYLE_EVERY
        if self.weights["ssim"] and self.paper:
            terms["ssim"] = 1 - ms_ssim(_padded(images, _MS_SSIM_SIDE), _padded(self.clean, _MS_SSIM_SIDE), 1, False)
        elif self.weights["ssim"]:  # one scale, as reported, and as a loss to the whole photo
            terms["ssim"] = (1 - ssim(_padded(images, 11), _padded(self.clean, 11), 1, False)) * self.share
        if self.weights["tv"]:
            terms["tv"] = (
                total_variation(images) if self.paper else total_variation(images - self.clean) / self.mask.sum()
            )
        if step % period == 0 and (self.weights["style"] or self.content is not None):
            maps, content = self.net(images)
            terms["style"] = period * self._style(grams(maps, self.mask))
            if self.content is not None:
                scale = len(self.content[0]) ** 2 if self.paper else self.content.square().mean()
                terms["content"] = period * (content.float() - self.content).square().mean((1, 2, 3)) / scale
        return sum((self.weights[name] * term for name, term in terms.items()), images.new_zeros(len(images)))

    def _style(self, own: list[Tensor]) -> Tensor:
        scales = [len(gram[0]) if self.paper else gram.square().mean().sqrt() for gram in self.style]
        return transfer_cost(*([gram / scale for gram, scale in zip(side, scales)] for side in (own, self.style)))
