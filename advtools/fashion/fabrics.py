"""Fabric swatches: the built-in generated ones, and the fabric of a garment photo."""

import cv2
import numpy as np

SIDE = 128
_PALETTES = {  # ground, then three inks
    "charcoal": ((24, 24, 28), (58, 58, 64), (88, 86, 92), (44, 36, 40)),
    "navy": ((22, 32, 62), (48, 68, 110), (96, 112, 146), (30, 62, 66)),
    "denim": ((68, 102, 150), (116, 148, 186), (40, 64, 110), (168, 188, 210)),
    "olive": ((78, 86, 52), (120, 116, 76), (46, 54, 36), (98, 74, 50)),
    "brick": ((140, 38, 40), (88, 26, 34), (186, 96, 80), (52, 34, 40)),
    "sand": ((190, 166, 128), (146, 116, 84), (218, 202, 172), (112, 88, 66)),
    "ash": ((126, 128, 132), (88, 90, 98), (170, 172, 174), (104, 112, 130)),
    "ivory": ((226, 224, 218), (180, 188, 202), (202, 194, 182), (146, 156, 176)),
}


def _waves(rng: np.random.Generator, sigma: float) -> np.ndarray:
    """Smooth noise of unit deviation that tiles."""
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIDE)] * 2))
    field = np.fft.ifft2(
        np.fft.fft2(rng.normal(size=(SIDE, SIDE))) * np.exp(-2 * (np.pi * sigma * frequency) ** 2)
    ).real
    return (field - field.mean()) / field.std()


def _patterns() -> dict[str, list[np.ndarray]]:
    """For each pattern, how much of each ink covers each pixel."""
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:SIDE, :SIDE]
    spot = np.hypot((x + 16 * (y // 32 % 2)) % 32 - 15.5, y % 32 - 15.5)
    rosette, petal = _waves(rng, 4), np.arctan2(y % 64 - 31.5, x % 64 - 31.5)
    bloom = np.hypot(x % 64 - 31.5, y % 64 - 31.5)
    return {
        "plaid": [(x % 64 < 26) * 0.55 + (y % 64 < 26) * 0.45, ((x % 64 // 4 == 11) | (y % 64 // 4 == 11)) * 0.7],
        "stripes": [y % 32 < 14, y % 32 // 3 == 7],
        "dots": [spot < 9, spot < 5],
        "camouflage": [_waves(rng, 6) > 0.3, _waves(rng, 6) > 0.8, _waves(rng, 5) > 0.8],
        "leopard": [rosette > 0.3, np.abs(rosette - 0.6) < 0.3],
        "floral": [bloom < 19 + 7 * np.cos(5 * petal), bloom < 6, np.hypot((x + 32) % 64 - 32, (y + 32) % 64 - 32) < 7],
    }


def built_in() -> dict[str, np.ndarray]:
    swatches = {}
    for pattern, layers in _patterns().items():
        for palette, (ground, *inks) in _PALETTES.items():
            cloth = np.full((SIDE, SIDE, 3), ground, np.float32)
            for cover, ink in zip(layers, inks):
                cloth += cv2.GaussianBlur(cover.astype(np.float32), (0, 0), 1)[..., None] * (ink - cloth)
            swatches[f"{palette} {pattern}"] = cloth.round().astype(np.uint8)
    return swatches


def swatch(photo: np.ndarray) -> np.ndarray:
    """The largest square of a garment photo that holds none of its plain background; of a close-up, the middle."""
    height, width = photo.shape[:2]
    scale = 96 / max(height, width)
    small = cv2.resize(photo, [max(8, round(side * scale)) for side in (width, height)], interpolation=cv2.INTER_AREA)
    colours = cv2.cvtColor(cv2.blur(small, (3, 3)).astype(np.float32) / 255, cv2.COLOR_RGB2Lab)
    backdrop = np.median(np.concatenate([colours[0], colours[-1], colours[:, 0], colours[:, -1]]), 0)
    garment = (np.linalg.norm(colours - backdrop, axis=2) > 12).astype(np.uint8)
    garment = np.pad(cv2.morphologyEx(garment, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8)), 1)
    room = cv2.distanceTransform(garment, cv2.DIST_C, 3)[1:-1, 1:-1]
    rows, columns = np.indices(room.shape)
    off_centre = np.hypot(rows - room.shape[0] / 2, columns - room.shape[1] / 2)
    row, column = np.unravel_index((room - 0.3 * off_centre).argmax(), room.shape)
    y, x, half = (
        (row + 0.5) / room.shape[0] * height,
        (column + 0.5) / room.shape[1] * width,
        0.8 * (room[row, column] - 1) / scale,
    )
    if room[row, column] < 8:  # no garment stands out from the border
        y, x, half = height / 2, width / 2, min(height, width) / 5
    square = photo[max(0, int(y - half)) : int(y + half) + 1, max(0, int(x - half)) : int(x + half) + 1]
    return cv2.resize(square, (SIDE, SIDE), interpolation=cv2.INTER_AREA)


def tiled(fabric: np.ndarray, shape: tuple[int, int], side: int) -> np.ndarray:
    """The swatch at `side` pixels, mirrored over an image of this shape."""
    tile = cv2.resize(fabric, (side, side), interpolation=cv2.INTER_AREA)
    return np.pad(tile, [(0, shape[0]), (0, shape[1]), (0, 0)], "symmetric")[: shape[0], : shape[1]]
