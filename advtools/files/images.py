"""The one image decoder: any photo becomes upright 8-bit RGB, as a viewer shows it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError
from PIL.Image import open as open_image  # bound now, because importing ultralytics replaces `Image.open`

from advtools.errors import InputError, reason

type Shape = tuple[int, int]  # height, width
MAX_PIXELS = 210_000_000
MAX_BYTES = 1 << 30
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic", ".heif", ".hif"}
SUFFIXES |= {".tif", ".tiff", ".bmp", ".gif", ".jp2", ".ppm", ".pgm"}
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM")  # none starts a program
_SIGNATURE = "advtools"

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or MAX_PIXELS, MAX_PIXELS)


class UnreadableImage(InputError):
    """Bytes that are no whole image."""


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with open_image(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"larger than {MAX_PIXELS // 10**6} megapixels")
            yield image
    except UnidentifiedImageError as error:
        raise UnreadableImage("not an image in a known format") from error
    except MemoryError:
        raise
    except Exception as error:  # each codec has its own kinds
        raise UnreadableImage(reason(error)) from error


def shape_of(data: bytes) -> Shape:
    """The upright size, from the header alone."""
    with _opened(data) as image:
        # Pillow's TIFF reader has turned the size already.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return (image.width, image.height) if turned else (image.height, image.width)


def decode(data: bytes) -> np.ndarray:
    """[H, W, 3] bytes of the first frame. Transparent parts are white."""
    with _opened(data) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return np.array(_to_rgb(image))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        grey = (values * np.float32(255 if image.mode == "F" else 1 / 257)).round().clip(0, 255).astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile", b""))[16:20] == b"CMYK":
        return ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")  # type: ignore[return-value]
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decode_mask(data: bytes) -> np.ndarray:
    """[H, W] booleans: the light pixels of a black-and-white picture, or the non-zero ones of a label map."""
    with _opened(data) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if "A" in image.mode and (alpha := np.asarray(image.getchannel("A"))).min() < 128:
            return alpha >= 128
        values = np.atleast_3d(np.asarray(image.convert("RGB") if len(image.getbands()) > 1 else image)).max(2)
        if image.mode == "P" and sum((image.getpalette() or [0])[:3]) == 3 * 255:  # index 0 is white
            values = np.asarray(image.convert("L"))
        return values > (127 if values.max() >= 250 else 0)


def encode(pixels: np.ndarray, kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, **options)
    return buffer.getvalue()


def encode_png(pixels: np.ndarray, source: bytes | None = None) -> bytes:
    """A PNG signed as ours. It keeps the source's RGB colour profile, and no other metadata such as its location."""
    signed = PngImagePlugin.PngInfo()
    signed.add_text("Software", _SIGNATURE)
    profile = b""
    if source is not None and pixels.ndim == 3:
        with _opened(source) as image:
            profile = image.info.get("icc_profile") or b""
    return encode(
        pixels, "PNG", pnginfo=signed, compress_level=1, icc_profile=profile if profile[16:19] == b"RGB" else None
    )


def is_ours(data: bytes) -> bool:
    try:
        with _opened(data) as image:
            return image.info.get("Software") == _SIGNATURE
    except UnreadableImage:
        return False


def sample_photos() -> list[Path]:
    """The two photos that ship inside `ultralytics`, found without importing it."""
    spec = find_spec("ultralytics")
    assert spec is not None and spec.origin is not None
    return [Path(spec.origin).with_name("assets") / name for name in ("bus.jpg", "zidane.jpg")]
