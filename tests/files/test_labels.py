import json

import numpy as np
import pytest

from advtools import names
from advtools.errors import InputError
from advtools.files.labels import Labels, numbering
from advtools.models.detections import decode_mask

COCO = {
    "images": [{"id": 7, "file_name": "val/A.JPG", "height": 720, "width": 1280}],
    "categories": [{"id": 4, "name": "Motorbike"}],
    "annotations": [
        {
            "image_id": 7,
            "category_id": 4,
            "bbox": [320, 180, 320, 180],
            "segmentation": [[320, 180, 640, 180, 640, 360, 320, 360]],
        }
    ],
}
BDD = [
    {
        "name": "a.jpg",
        "labels": [{"category": "motor", "box2d": {"x1": 320, "y1": 180, "x2": 640, "y2": 360}}, {"category": "lane"}],
    }
]
TEXTS = {
    "coco.json": json.dumps(COCO, indent=1),
    "bdd.JSON": json.dumps(BDD, indent=1),
    "boxes/a.txt": "3 0.375 0.375 0.25 0.25\n",
    "polygons/A.TXT": "3.0\t0.25 0.25 0.5 0.25 0.5 0.5 0.25 0.5\n",
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("saved", [lambda text: text, lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n\r\n")])
def test_every_format_gives_the_same_object(tmp_path, name, saved):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_bytes(saved(TEXTS[name]).encode())
    found = Labels(tmp_path / name.split("/")[0]).of("a.png", (720, 1280), "*")
    assert [names.canonical(label) for label in found.labels] == ["motorcycle"]
    np.testing.assert_allclose(found.boxes, [[320, 180, 640, 360]])
    assert [decode_mask(mask).sum() for mask in found.masks] == [320 * 180] * (name in ("coco.json", "polygons/A.TXT"))


def test_yolo_labels_use_their_own_names_and_folders(tmp_path):
    for folder, number in (("x", 0), ("y", 1)):
        (tmp_path / "labels" / folder).mkdir(parents=True)
        (tmp_path / "labels" / folder / "a.txt").write_text(f"{number} .5 .5 .1 .1")
    (tmp_path / "data.yaml").write_text("names: {0: helmet, 1: vest}")
    labels = Labels(tmp_path)
    assert labels.of("y/a.jpg", (9, 9)).labels == ["vest"]
    assert len(labels.of("background.jpg", (9, 9))) == 0
    with pytest.raises(InputError, match="2 entries"):
        labels.of("a.jpg", (9, 9))


@pytest.mark.parametrize(
    ("text", "message"),
    [("0 100 100 20 20", "line 1.*fractions"), ("0 0,5 0,5 0,1 0,1", "line 1"), ("99 .5 .5 .1 .1", "class 99")],
)
def test_bad_yolo_lines_are_named(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        Labels(tmp_path).of("a.jpg", (9, 9))


def test_labels_in_another_frame_or_for_other_photos_are_refused(tmp_path):
    (tmp_path / "coco.json").write_text(TEXTS["coco.json"])
    with pytest.raises(InputError, match="EXIF"):
        Labels(tmp_path / "coco.json").of("a.jpg", (1280, 720))
    with pytest.raises(InputError, match="none of the photos"):
        Labels(tmp_path / "coco.json").require_any(["b.jpg"])


def test_a_box_that_is_no_number_is_refused(tmp_path):
    (tmp_path / "coco.json").write_text(json.dumps(COCO).replace("[320, 180, 320", "[NaN, 180, 320"))
    with pytest.raises(InputError, match="box of a Motorbike"):
        Labels(tmp_path / "coco.json")


def test_classes_go_by_name():
    from advtools.models.vision import COCO_91

    assert numbering(COCO_91) == names.COCO
    assert [names.find(name, COCO_91) for name in ("TEDDY_BEAR", "motor", "N/A")] == ["teddy bear", "motorcycle", None]
    assert names.find("bike", ["bicycle", "Bike"]) == "Bike"
    with pytest.raises(InputError, match="nearest names are: giraffe"):
        names.require("girafe", names.COCO, "it")
