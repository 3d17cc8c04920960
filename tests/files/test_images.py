import io

import numpy as np
import pytest
from PIL import Image, ImageCms
from toys import picture, save

from advtools.errors import InputError
from advtools.files import images, photos

QUADRANTS = np.kron([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [120, 120, 120]]], np.ones((16, 24, 1))).astype(np.uint8)
# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, 3),
}


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_format_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(Image.fromarray(STORED[orientation](QUADRANTS)), kind, exif=exif.tobytes())
    assert images.shape_of(data) == (32, 48)
    assert np.abs(images.decode(data).astype(int) - QUADRANTS).mean() < 12


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (Image.new("L", (8, 8), 70), "PNG", {}, (70, 70, 70)),
        (Image.new("1", (8, 8), 1), "TIFF", {}, (255, 255, 255)),
        (Image.new("I;16", (8, 8), 100 * 257), "PNG", {}, (100, 100, 100)),
        (Image.new("F", (8, 8), 0.4), "TIFF", {}, (102, 102, 102)),
        (Image.new("LAB", (8, 8), (255, 128, 128)), "TIFF", {}, (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "PNG", {}, (127, 127, 127)),
        (Image.new("RGB", (8, 8), (0, 0, 200)).quantize(), "PNG", {}, (0, 0, 200)),
        (Image.new("RGB", (8, 8), (9, 9, 9)), "PNG", {"transparency": (9, 9, 9)}, (255, 255, 255)),
        (
            Image.new("RGB", (8, 8), "red"),
            "GIF",
            {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]},
            (255, 0, 0),
        ),
    ],
)
def test_every_mode_gives_what_a_viewer_shows(image, kind, options, colour):
    pixels = images.decode(encoded(image, kind, **options))
    assert pixels.shape == (8, 8, 3) and pixels.dtype == np.uint8
    assert np.abs(pixels.astype(int) - colour).max() <= 2


def test_real_awkward_files(assets):
    entries = photos.collect([assets / "data/odd-images"])
    found = {item.name: pixels for item, pixels in photos.readable(entries)}
    assert len(found) == 49
    assert all(found[entry.info["name"]].shape == (*entry.shape, 3) for entry in entries)
    alike = [("exif_orientation/Landscape_1.jpg", f"exif_orientation/Landscape_{n}.jpg") for n in (3, 6, 7)]
    alike += [
        ("pillow/hopper.png", f"pillow/{name}")
        for name in ("hopper.webp", "hopper.Lab.tif", "avif_hopper.avif", "hopper.gif")
    ]
    for first, second in alike:
        assert np.abs(found[first].astype(int) - found[second]).mean() < 12, second


def test_a_png_keeps_the_colour_profile_but_not_the_location():
    exif, profile = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[0x010F] = "camera"
    source = encoded(Image.fromarray(QUADRANTS), "JPEG", exif=exif, icc_profile=profile)
    written = Image.open(io.BytesIO(images.encode_png(QUADRANTS, source)))
    assert written.info["icc_profile"] == profile and not written.getexif()


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m * 255,
        lambda m: m,
        lambda m: np.dstack([m * 0] * 3 + [m * 255]),
        lambda m: np.dstack([m * 255, m * 0, m * 0]),
    ],
)
def test_masks_as_people_save_them(make):
    mask = (QUADRANTS[..., 0] > 200).astype(np.uint8)
    assert (images.decode_mask(encoded(Image.fromarray(make(mask)), "PNG")) == mask).all()


def test_folders_as_people_have_them(tmp_path):
    for name in ("a/x.JPG", "b/x.JPG", "b/x.png", "b/deep/фото 1.jpeg"):
        save(tmp_path / name, picture(0))
    for stray in (".DS_Store", "a/._x.JPG", "a/Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_bytes(b"junk")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    entries = photos.collect([tmp_path, tmp_path / "a/x.JPG"])
    assert [entry.info["name"] for entry in entries] == ["a/x.JPG", "b/x.JPG", "b/x.png", "b/deep/фото 1.jpeg"]
    assert photos.stems(entries) == ["a_x", "b_x.JPG", "b_x.png", "фото 1"]
    assert list(photos.find([tmp_path / "a/x.JPG", tmp_path / "b/x.JPG"]).values()) == ["a/x.JPG", "b/x.JPG"]


@pytest.mark.parametrize(
    "text",
    ["p/one.png\np/two b.png", "\ufeffp/one.png\r\n\r\n p/two b.png \r\n", '# list\nP\\ONE.PNG\n"p/Two B.png"\n'],
)
def test_lists_as_people_save_them(tmp_path, text):
    wanted = [save(tmp_path / "p" / name, picture(0)) for name in ("one.png", "two b.png")]
    (tmp_path / "list.TXT").write_bytes(text.encode())
    assert list(photos.find([tmp_path / "list.TXT"])) == wanted


@pytest.mark.parametrize(
    ("data", "message"), [(b"gone.png", "line 1: no such file"), ("a".encode("utf-16"), "UTF-8"), (b"\n", "no photos")]
)
def test_bad_lists(tmp_path, data, message):
    (tmp_path / "list.txt").write_bytes(data)
    with pytest.raises(InputError, match=message):
        photos.collect([tmp_path / "list.txt"])
