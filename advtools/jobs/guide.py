"""The two stages that turn a guide photo into an attention file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from advtools import names
from advtools.attacks import attention as attend
from advtools.errors import InputError
from advtools.files import disk, images, photos, store
from advtools.files.header import Header
from advtools.files.output import claim
from advtools.files.photos import Item
from advtools.models.load import load, record
from advtools.models.locate import locate, recall
from advtools.models.spec import Spec
from advtools.provenance import history
from advtools.report.pictures import heat_map
from advtools.settings import Mode

SEEN = 0.25  # the confidence at which a guide shows its object


def extract_features(guide: Path, model: str, layers: Sequence[str], device: str, output: Path | None) -> None:
    entries = photos.collect([guide])
    if len(entries) != 1:
        raise InputError(f"the guide is one photo, and {guide} holds {len(entries)}; `advtools sample` can choose one")
    item, pixels = photos.decoded(entries[0].load())
    if pixels is None:
        raise InputError(f"cannot read {guide}: {item.info['error']}")
    ref = locate(model)
    net = load(ref, device)
    if not (layers := list(dict.fromkeys(layers or net.layers))):
        raise InputError(f"{ref.name} has no default feature layers; name some with --layer")
    header = Header(
        "features",
        {"layers": layers},
        [record(ref, net)],
        {"guide": item.info["sha256"]},
        1,
        commands=history(),
        device=str(net.device),
    )
    with claim(output, header, [*photos.paths(entries), *ref.files]) as out, torch.no_grad():
        canvas = torch.from_numpy(net.spec.resize.canvas(pixels)[0]).to(net.device)
        features, _ = net.run(canvas, layers, candidates=False)
        out.finish({f"features.{layer}": values[0].cpu().numpy() for layer, values in features.items()}, [item])


def attention(
    source: Path, target: str, mode: Mode, model: str | None, picture: Path | None, device: str, output: Path | None
) -> None:
    with store.read(source, "features") as reader:
        ref = recall(reader.header.models[0], reader.label, model)
        net, item, layers = load(ref, device), reader.entries[0].load(), reader.header.settings["layers"]
        target, pixels = names.require(target, net.spec.names, ref.name), item.pixels()
        seen = net.predictor().detect(pixels, SEEN)
        if not len(seen.named(target)):
            sees = ", ".join(f"{label} {seen.named(label).scores[0]:.2f}" for label in dict.fromkeys(seen.labels))
            raise InputError(f"{ref.name} sees no {target} in {item.name}; it sees {sees or 'nothing'}")
        settings = {"layers": layers, "target": target, "mode": mode}
        header = reader.derived("attention", settings, [record(ref, net)], {}, None, str(net.device))
        if picture:
            _check_picture(picture, [source, *ref.files, *([output] if output else [])])
        with claim(output, header, [source, *ref.files]) as out:
            number, box = net.spec.names.index(target), seen.named(target).boxes[0]
            features = {layer: torch.from_numpy(reader.arrays[f"features.{layer}"]).to(net.device) for layer in layers}
            paper = attend.published(net, pixels, features, number, box, mode)
            arrays = paper.stored("paper") | attend.tuned(net, pixels, layers, number, box, mode).stored("tuned")
            if picture:
                disk.write_bytes(picture, images.encode_png(attention_picture(item, header, arrays)))
            out.finish(arrays, [item])


def _check_picture(picture: Path, others: list[Path]) -> None:
    disk.check_output(picture, others)
    if picture.suffix.lower() != ".png" or picture.resolve() in [path.resolve() for path in others]:
        raise InputError(f"--heatmap needs a name of its own that ends in .png, not {picture}")
    if picture.is_file() and not images.is_ours(picture.read_bytes()):
        raise InputError(f"{picture} exists and was not made by advtools; choose another name")


def attention_picture(guide: Item, header: Header, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """The guide under the heat of its published attention, summed over channels and layers."""
    maps = [arrays[f"paper.weights.{layer}"].sum(0) for layer in header.settings["layers"]]
    pixels = guide.pixels()
    return heat_map(pixels, maps, Spec.from_json(header.models[0]["spec"]).resize.frame(pixels.shape[:2]))
