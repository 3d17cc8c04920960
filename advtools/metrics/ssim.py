"""SSIM (Wang et al., 2004) with an 11-pixel Gaussian window, averaged over the three channels."""

import numpy as np

from advtools.models.detections import mask_box

RADIUS = 5


def similarity(clean: np.ndarray, changed: np.ndarray, mask: np.ndarray | None = None) -> tuple[float, float | None]:
    """SSIM of the whole photo, and inside `mask` if it has any pixel. Only the part that changed is worked through."""
    from skimage.metrics import structural_similarity

    values = np.ones(clean.shape[:2], np.float32)
    if (differs := (clean != changed).any(2)).any():
        left, top, right, bottom = mask_box(differs)
        part = np.s_[max(0, top - 2 * RADIUS) : bottom + 2 * RADIUS, max(0, left - 2 * RADIUS) : right + 2 * RADIUS]
        height, width = values[part].shape
        room = [(0, max(0, 2 * RADIUS + 1 - side)) for side in (height, width)]
        values[part] = 0
        for channel in range(3):
            pair = (
                np.pad(image[part][..., channel].astype(np.float32), room, "symmetric") for image in (clean, changed)
            )
            own = structural_similarity(
                *pair, data_range=255, gaussian_weights=True, use_sample_covariance=False, full=True
            )
            values[part] += own[1][:height, :width] / 3
    inner = values[RADIUS:-RADIUS, RADIUS:-RADIUS] if min(values.shape) > 2 * RADIUS else values
    return float(inner.mean(dtype=float)), float(
        values[mask].mean(dtype=float)
    ) if mask is not None and mask.any() else None
