"""The stage `eot-attack`: FashionAdv, and the baselines it was compared with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import cv2
import numpy as np

from advtools import names
from advtools.attacks.fabricate import noisy
from advtools.attacks.fashion import Fashion
from advtools.attacks.hiders import Baseline
from advtools.attacks.view import Victim
from advtools.errors import InputError
from advtools.fashion.style import load_style_net
from advtools.files import disk, photos, store
from advtools.files.output import claim
from advtools.files.photos import Item
from advtools.jobs.each import each_photo, workers_for
from advtools.models import hub
from advtools.models.contract import Detector
from advtools.models.detections import decode_mask, slices
from advtools.models.load import load, record
from advtools.models.locate import locate
from advtools.progress import log
from advtools.settings import Hiding, Runtime
from advtools.transforms import corruptions

BOUNDED = ("noise", "fgsm", "bim", "pgd")
SCENE_SEGMENTER = "nvidia/segformer-b0-finetuned-ade-512-512"
type Regions = Callable[[np.ndarray], Mapping[str, np.ndarray]]


def _completed(settings: Hiding, source_style_net: str | None) -> Hiding:
    if settings.eps is not None and settings.method not in BOUNDED:
        raise InputError(f"--eps does not bound --method {settings.method}; it goes with {', '.join(BOUNDED)}")
    if settings.method == "cadv" and not settings.coloriser:
        raise InputError("--method cadv needs --coloriser, the path of its authors' latest_net_G.pth")
    return replace(
        settings,
        eps=(settings.eps or 8) if settings.method in BOUNDED else None,
        defences=tuple(corruptions.parse(name).name for name in settings.defences),
        style_net=settings.style_net or source_style_net,
    )


def _regions(name: str, model: Detector, person: str) -> tuple[Regions, str]:
    """ColorFool's sensitive regions, and the hash of what finds them."""
    if name == "people":

        def people(pixels: np.ndarray) -> dict[str, np.ndarray]:
            found, mask = model.predictor().detect(pixels, 0.25, person).named(person), np.zeros(pixels.shape[:2], bool)
            for row, box in enumerate(found.boxes.round().astype(int)):
                own = decode_mask(code) if found.masks and (code := found.masks[row]) else np.ones_like(mask)
                mask[slices(box)] |= own[slices(box)]
            return {"person": mask}

        return people, name
    from advtools.attacks.colour import REGIONS
    from advtools.fashion.parsers import Segmenter

    segment = Segmenter(folder := hub.snapshot(name), model.device)
    firsts = {number: label.split(",")[0].strip().lower() for number, label in segment.labels.items()}
    numbers = {
        region: [number for number, label in firsts.items() if label in labels] for region, labels in REGIONS.items()
    }
    if not numbers["person"]:
        raise InputError(f"--regions {name} has no person class; it needs a segmenter trained on ADE20K")

    def scene(pixels: np.ndarray) -> dict[str, np.ndarray]:
        labels = segment(pixels)
        return {region: np.isin(labels, own) for region, own in numbers.items()}

    return scene, hub.folder_digest(folder)


def _attacker(settings: Hiding, models: Sequence[Detector], person: str) -> tuple[Fashion | Baseline, str]:
    """The method, and the hash of the other network that it uses."""
    device = models[0].device
    if settings.method in ("fashion", "tadv"):
        net = load_style_net(settings.style_net, "paper" if settings.method == "tadv" else settings.preset, device)
        return (Fashion if settings.method == "fashion" else Baseline)(settings, models, net), net.sha256
    if settings.method == "colorfool":
        regions, sha256 = _regions(settings.regions or SCENE_SEGMENTER, models[0], person)
        return Baseline(settings, models, regions=regions), sha256
    if settings.method == "cadv":
        from advtools.fashion.coloriser import load_coloriser

        sha256 = disk.file_digest(path := Path(str(settings.coloriser)))
        return Baseline(settings, models, coloriser=load_coloriser(path).to(device)), sha256
    return Baseline(settings, models), ""


def eot_attack(
    source: Path, model_names: Sequence[str], settings: Hiding, runtime: Runtime, output: Path | None
) -> None:
    needs_style = settings.method in ("fashion", "tadv")
    with store.read(source, *(["styled"] if needs_style else ["styled", "clothes"])) as reader:
        earlier = reader.header.settings
        # The paper's network is never swapped for another unless the user chose that one under the paper preset.
        inherits = needs_style and (settings.preset == "tuned" or earlier.get("preset") == "paper")
        settings = _completed(settings, earlier.get("style_net") if inherits else None)
        refs = [locate(name) for name in model_names]
        models = [load(ref, runtime.device, runtime.compile) for ref in refs]
        people = [names.require(names.PERSON, model.spec.names, ref.name) for model, ref in zip(models, refs)]
        attacker, helper = _attacker(settings, models, people[0])
        facts = asdict(settings) | {
            "goal": "hide",
            "masked": settings.method == "fashion",
            "strategy": earlier.get("strategy"),
        }
        facts |= {"style_net": attacker.net.name if attacker.net else None, "coloriser": None}
        records = [record(*pair) for pair in zip(refs, models)]
        header = reader.derived(
            "adversarial", facts, records, {"helper network": helper}, runtime.shard, str(models[0].device)
        )

        def work(items: list[Item], pixels: list[np.ndarray]) -> list[Item]:
            item, photo = items[0], pixels[0]
            changed, steps, healthy = _hidden(attacker, item, Victim.of(photo, models), people)
            if not healthy:
                log.warning("%s: the gradient is zero or not finite, so a failure proves nothing", item.name)
            return [item.plus({"steps": steps, "gradient": healthy}, delta=photos.difference(changed, photo))]

        with claim(output, header, [source, *(path for ref in refs for path in ref.files)]) as out:
            if not out.up_to_date():
                workers = workers_for(models, runtime, len(header.indices)) if settings.method == "fashion" else 1
                each_photo(out, reader.entries, work, "attacking", workers=workers)


def _hidden(
    attacker: Fashion | Baseline, item: Item, victim: Victim, people: Sequence[str]
) -> tuple[np.ndarray, int, bool]:
    """The attacked photo, the steps taken, and whether the model gave a gradient."""
    settings, fabric = attacker.settings, item.arrays.get("style")
    rng = item.rng(settings.seed)
    if settings.method == "noise":
        return noisy(victim.photo, settings.eps or 0, rng), 0, True
    if isinstance(attacker, Baseline):
        work, steps, healthy = attacker(victim, fabric, rng)
        return victim.enlarged(work, smooth=settings.eps is None), steps, healthy
    full = item.arrays["mask"]
    mask = cv2.resize(full, victim.work.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0
    if fabric is None or not mask.any():
        return victim.photo, 0, True
    boxes = [
        model.predictor().detect(victim.work, 0.25).named(name).boxes for model, name in zip(attacker.models, people)
    ]
    work, steps, healthy = attacker(victim, mask, fabric, boxes, rng)
    return np.where(full[..., None] > 0, victim.enlarged(work, smooth=True), victim.photo), steps, healthy
