"""FashionAdv's five random transforms, differentiable and in the paper's order."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from advtools.transforms.adaptive import blurred, through
from advtools.transforms.corruptions import Corruption

type Transform = Callable[[Tensor, np.random.Generator], Tensor]


def perspective(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Each corner moves by up to 0.2, in coordinates that run from -1 to 1."""
    from kornia.geometry import warp_perspective

    size = np.maximum(images.shape[:1:-1], 2)
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    moved = corners + rng.uniform(-0.2, 0.2, (4, 2)) / 2
    matrix = cv2.getPerspectiveTransform(*((points * size).astype(np.float32) for points in (corners, moved)))
    return warp_perspective(images, images.new_tensor(matrix).expand(len(images), 3, 3), images.shape[2:])


def blur(images: Tensor, rng: np.random.Generator) -> Tensor:
    return blurred(images, int(rng.choice([1, 3, 5, 7, 9, 11])), rng.uniform(0.1, 3))


def colour(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Hue by 0.02 of a turn; saturation, brightness and contrast by 0.2. All four are one affine map of RGB."""
    saturation, brightness, contrast = 1 + rng.uniform(-0.2, 0.2, 3)
    turn = cv2.Rodrigues(np.full(3, rng.uniform(-0.02, 0.02) * 2 * np.pi / np.sqrt(3)))[0]  # about the grey axis
    grey = np.tile([0.299, 0.587, 0.114], (3, 1))
    matrix = brightness * (grey + saturation * (np.eye(3) - grey)) @ turn
    mixed = (images.permute(0, 2, 3, 1) @ images.new_tensor(matrix.T)).permute(0, 3, 1, 2)
    return torch.lerp(mixed.detach().mean((1, 2, 3), keepdim=True), mixed, contrast).clamp(0, 1)


def noise(images: Tensor, rng: np.random.Generator) -> Tensor:
    generator = torch.Generator(images.device).manual_seed(int(rng.integers(1 << 62)))
    return (images + torch.empty_like(images).uniform_(-0.02, 0.02, generator=generator)).clamp(0, 1)


def jpeg(images: Tensor, rng: np.random.Generator) -> Tensor:
    """A differentiable approximation, at a quality from 18 to 22."""
    from kornia.enhance import jpeg_codec_differentiable

    return jpeg_codec_differentiable(images.contiguous(), images.new_tensor([rng.uniform(18, 22)])).clamp(0, 1)


def real_jpeg(images: Tensor, rng: np.random.Generator) -> Tensor:
    """The real codec, at a quality from 10 to 90."""
    return through(images, Corruption("jpeg", (("jpeg", 10 * 9 ** rng.random()),)), [rng] * len(images))


# Each with the chance that a step uses it. Drawn together, as published, they hide most people by themselves,
# and the attack is then never told what still shows in the plain photo.
PAPER: dict[str, tuple[Transform, float]] = {f.__name__: (f, 1) for f in (perspective, blur, colour, noise, jpeg)}
TUNED = {
    "perspective": (perspective, 0.05),
    "blur": (blur, 0.1),
    "colour": (colour, 0.15),
    "noise": (noise, 0.15),
    "jpeg": (real_jpeg, 0.55),
}


def transformed(images: Tensor, names: Sequence[str], paper: bool, rng: np.random.Generator) -> Tensor:
    for name, (transform, chance) in (PAPER if paper else TUNED).items():
        if name in names and rng.random() < chance:
            images = transform(images, rng)
    return images
