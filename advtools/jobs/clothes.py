"""The stages `parse-clothes` and `select-style`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
import torch
from safetensors.torch import load, save

from advtools import cluster
from advtools.attacks.view import as_levels
from advtools.errors import InputError
from advtools.fashion import fabrics
from advtools.fashion.parsers import load_parser
from advtools.fashion.style import StyleNet, grams, load_style_net, transfer_cost
from advtools.files import disk, images, photos, store
from advtools.files.header import Header
from advtools.files.output import claim
from advtools.files.photos import Item
from advtools.jobs.each import each_photo
from advtools.models.detections import mask_box, slices
from advtools.models.load import pick_device
from advtools.progress import log, track
from advtools.provenance import history
from advtools.settings import Preset, Runtime

STYLE_SIDE = 448  # clothes larger than this are shrunk before their texture is measured


class _OwnMasks:
    """A folder of the user's masks, named as the photos are or as `export` names them."""

    def __init__(self, folder: Path, entries: Sequence[photos.Entry]) -> None:
        found = photos.find([folder])
        by_name = {
            Path(name.casefold()).with_suffix(""): path
            for path, name in sorted(found.items(), key=lambda pair: pair[0].suffix.lower() == ".png")
        }
        own = {path.resolve() for path in photos.paths(entries)}
        self.paths = {}
        for entry, stem in zip(entries, photos.stems(entries)):
            name = entry.info["name"].casefold()
            path = next(
                (
                    by_name[key]
                    for key in (Path(name), Path(name).with_suffix(""), Path(stem.casefold()))
                    if key in by_name
                ),
                None,
            )
            if entry.shape and (path is None or path.resolve() in own):
                raise InputError(
                    f"{folder} has no mask for {entry.info['name']}: expected {stem}.png, black if it shows no clothes"
                )
            if path and entry.shape:
                self.paths[entry.index] = path
                if (shape := self.read(entry.index).shape) != entry.shape:
                    sizes = f"{shape[1]}x{shape[0]}, but its photo, upright, is {entry.shape[1]}x{entry.shape[0]}"
                    raise InputError(f"{path} is {sizes}")
        self.sha256 = disk.digest([disk.file_digest(path) for path in self.paths.values()])

    def read(self, index: int) -> np.ndarray:
        try:
            return images.decode_mask(self.paths[index].read_bytes())
        except images.UnreadableImage as error:
            raise InputError(f"cannot read {self.paths[index]}: {error}") from error


def parse_clothes(sources: Sequence[Path], parser: str | None, runtime: Runtime, output: Path | None) -> None:
    shard, entries = cluster.parse_shard(runtime.shard), photos.collect(sources)
    is_folder = parser is not None and Path(parser).is_dir() and not Path(parser, "config.json").exists()
    device = pick_device(runtime.device)
    parse = _OwnMasks(Path(str(parser)), entries) if is_folder else load_parser(parser, device)
    inputs = {"photos": photos.fingerprint(entries), "parser": parse.sha256}
    settings = {"parser": Path(parser).name if parser else "default"}
    header = Header("clothes", settings, [], inputs, len(entries), list(shard), history(), str(device))

    def work(items: list[Item], pixels: list[np.ndarray]) -> list[Item]:
        mask, person = (parse.read(items[0].index), True) if isinstance(parse, _OwnMasks) else parse(pixels[0])
        status = "clothes" if mask.any() else "no visible clothes" if person else "no person"
        return [items[0].plus({"status": status, "area": float(mask.mean())}, mask=mask.astype(np.uint8))]

    used = [*sources, *photos.paths(entries), *(parse.paths.values() if isinstance(parse, _OwnMasks) else ())]
    with claim(output, header, used) as out:
        if not out.up_to_date():
            each_photo(out, entries, work, "parsing clothes")
        with store.read(out.path) as reader:
            log.info("%s", ", ".join(f"{status}: {count}" for status, count in photos.census(reader.entries).items()))


def _corpus(styles: Path | None) -> dict[str, np.ndarray]:
    if styles is None:
        return fabrics.built_in()
    if not (
        swatches := {item.name: fabrics.swatch(pixels) for item, pixels in photos.readable(photos.collect([styles]))}
    ):
        raise InputError(f"none of the styles in {styles} can be read")
    return swatches


def _corpus_grams(net: StyleNet, swatches: Sequence[np.ndarray], key: str, device: torch.device) -> list[torch.Tensor]:
    path = disk.cache_dir("styles") / f"{disk.digest([key, net.sha256, net.levels])[:32]}.safetensors"
    if not path.exists():
        rows = []
        with track("measuring styles", len(swatches)) as advance:
            for swatch in swatches:
                rows.append(grams(net(as_levels([swatch], device) / 255)[0]))
                advance(1)
        disk.write_bytes(path, save({str(i): torch.cat(level).cpu() for i, level in enumerate(zip(*rows))}))
    stored = load(path.read_bytes())
    return [stored[str(i)].to(device) for i in range(len(stored))]


def select_style(
    source: Path,
    styles: Path | None,
    strategy: Literal["nearest", "random"],
    style_net: str | None,
    preset: Preset,
    seed: int,
    runtime: Runtime,
    output: Path | None,
) -> None:
    with store.read(source, "clothes", "styled") as reader:
        device, corpus = pick_device(runtime.device), _corpus(styles)
        labels, swatches = list(corpus), list(corpus.values())
        key = disk.digest([disk.digest(swatch.tobytes()) for swatch in swatches])
        net = load_style_net(style_net, preset, device) if strategy == "nearest" else None
        settings = {"strategy": strategy, "style_net": net.name if net else style_net, "preset": preset, "seed": seed}
        header = reader.derived(
            "styled", settings, [], {"styles": key, "style net": net.sha256 if net else ""}, runtime.shard, str(device)
        )
        with claim(output, header, [source]) as out:
            if out.up_to_date():
                return
            known = _corpus_grams(net, swatches, key, device) if net else []

            def work(items: list[Item], pixels: list[np.ndarray]) -> list[Item]:
                item, mask = items[0], items[0].arrays["mask"]
                if not mask.any():
                    return items
                choice = int(item.rng(seed).integers(len(swatches)))
                if net:
                    crop = slices(mask_box(mask))
                    scale = min(1, STYLE_SIDE / max(mask[crop].shape))
                    size = [max(1, round(side * scale)) for side in mask[crop].shape[::-1]]
                    clothes, inside = (
                        cv2.resize(array[crop], size, interpolation=cv2.INTER_AREA)
                        for array in (pixels[0], mask * np.uint8(255))
                    )
                    own = grams(
                        net(as_levels([clothes], device) / 255)[0],
                        as_levels([inside.reshape(*size[::-1], 1)], device) / 255,
                    )
                    choice = int(transfer_cost(own, known).argmin())
                return [item.plus({"style": labels[choice]}, style=swatches[choice])]

            each_photo(out, reader.entries, work, "choosing styles")
