"""The stage `evaluate`: rebuild each attacked photo, and run the normal prediction path on it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import advtools
from advtools import names
from advtools.files import attacked, disk, photos, store
from advtools.files.attacked import Attacked, Pair
from advtools.files.labels import Labels, numbering
from advtools.files.photos import Entry, Item
from advtools.metrics import checks, score
from advtools.metrics.ssim import similarity
from advtools.models.detections import Detections
from advtools.models.locate import ModelRef, locate, recall
from advtools.models.memo import Scorer
from advtools.progress import track
from advtools.provenance import history
from advtools.report import tables
from advtools.report.outputs import Outputs
from advtools.settings import EOT, Backend, check_conf
from advtools.threads import ahead, cores
from advtools.transforms import corruptions
from advtools.transforms.corruptions import Corruption

NOISE_SAMPLE = 24  # photos on which the noise control runs
_SETTINGS = ("goal", "method", "preset", "eps", "mode", "guide", "strategy")


@dataclass(frozen=True, kw_only=True)
class Scoring:
    models: Sequence[str] = ()
    images: Sequence[Path] = ()
    labels: Path | None = None
    corruptions: Sequence[str] = ()
    defences: Sequence[str] = ()
    conf: float = 0.5
    seed: int = 0
    backend: Backend = "onnx"
    device: str = "auto"


@dataclass(frozen=True)
class Trial:
    """One file against one model."""

    file: Attacked
    scorer: Scorer
    target: str  # in the model's own spelling
    options: Scoring
    labels: Labels | None

    @property
    def masks(self) -> str | None:
        return self.target if self.file.settings["goal"] == "hide" else None

    def look(self, pair: Pair, corruption: Corruption) -> tuple[Detections, Detections]:
        """The clean and the attacked photo, under one and the same draw of the corruption."""
        conf, sha256, seed = self.options.conf, pair.item.info["sha256"], self.options.seed
        identity = [sha256, corruption.name, seed] if corruption.chain else sha256
        clean = self.scorer.clean(identity, lambda: corruption(pair.clean, pair.item.rng(seed)), conf, self.masks)
        return clean, self.scorer.detect(corruption(pair.attacked, pair.item.rng(seed)), conf, self.masks)

    def _noise(self, pair: Pair) -> Detections:
        """The same changes in size, pixel by pixel, but up or down at random."""
        signs = pair.item.rng(self.options.seed).integers(0, 2, pair.clean.shape, np.int8) * 2 - 1
        noisy = pair.clean + (pair.attacked.astype(np.int16) - pair.clean) * signs
        return self.scorer.detect(noisy.clip(0, 255).astype(np.uint8), self.options.conf)

    def _truth(self, pair: Pair) -> Detections | None:
        truth = (
            self.labels.of(pair.item.name, pair.clean.shape[:2], self.masks and names.PERSON) if self.labels else None
        )
        if truth is None:
            return None
        known = [self.target] if self.masks else self.scorer.predictor.spec.names
        return truth.where(np.array([names.find(label, known) is not None for label in truth.labels], bool))

    def rows(self, conditions: Sequence[Corruption], workers: int, stem: str) -> list[dict[str, Any]]:
        sampled = set(sorted(entry.info["sha256"] for entry in self.file.entries if entry.shape)[:NOISE_SAMPLE])

        def one(entry: Entry) -> list[score.Seen] | Item:
            if isinstance(pair := self.file.pair(entry.load()), Item):
                return Item(pair.index, pair.info)
            mask = pair.item.arrays.get("mask")
            ssim = similarity(pair.clean, pair.attacked, None if mask is None else mask > 0) if self.masks else None
            looks, truth = [self.look(pair, condition) for condition in conditions], self._truth(pair)
            noises = [self._noise(pair) if entry.info["sha256"] in sampled else None] + [None] * len(looks)
            return [
                score.Seen(entry.index, pair.item.name, looks[0][0], *look, truth, pair.box, noise, ssim)
                for look, noise in zip(looks, noises)
            ]

        # Photos of one shape together: on a GPU, ONNX Runtime plans every convolution anew when the shape changes.
        resize = self.scorer.predictor.spec.resize
        entries = sorted(self.file.entries, key=lambda entry: resize.frame(entry.shape or (1, 1)).canvas)
        results = {}
        with track(f"scoring {stem}", len(self.file.entries)) as advance:
            for result, entry in zip(ahead(one, entries, workers), entries):
                results[entry.index] = result
                advance(1)
        ordered = [results[entry.index] for entry in self.file.entries]
        seen = [result for result in ordered if not isinstance(result, Item)]
        unreadable = [{"name": own.name, "error": own.info["error"]} for own in ordered if isinstance(own, Item)]
        facts = {"file": stem, "unreadable": unreadable, "photos": len(seen)}
        return [
            self._row(facts, condition, [photo[i] for photo in seen], len(conditions) > 1)
            for i, condition in enumerate(conditions)
        ]

    def _row(
        self, facts: dict[str, Any], condition: Corruption, seen: list[score.Seen], with_ap: bool
    ) -> dict[str, Any]:
        file, ref, predictor, conf = self.file, self.scorer.ref, self.scorer.predictor, self.options.conf
        infos = [entry.info for entry in file.entries]
        row = (
            facts
            | {key: file.settings.get(key) for key in _SETTINGS}
            | {"kind": file.header.kind, "target": self.target}
        )
        row |= {"model": ref.name, "model_sha256": ref.sha256, "provider": predictor.provider, "conf": conf}
        row |= {"attacked_models": [model["name"] for model in file.header.models]}
        row |= {"transfer": ref.sha256 not in [model["sha256"] for model in file.header.models]}
        row |= {"scored_on": file.photos, "also_fitted": file.also_fitted, "statuses": photos.census(file.entries)}
        row |= {"corruption": condition.name, "defence": condition in map(corruptions.parse, self.options.defences)}
        row |= {"adapted": condition.name in [*file.settings["defences"], *[EOT] * file.settings.get("eot", 0)]}
        row["no_gradient"] = sum(not info.get("gradient", file.header.results.get("gradient", True)) for info in infos)
        if self.masks:
            row |= score.hiding(seen, self.target, conf, predictor.spec.masks is not None)
        else:
            row |= score.fabrication(seen, self.target, conf, with_ap)
        return row | {"warnings": checks.doubts(row)}


def _trials(files: Sequence[Attacked], options: Scoring) -> tuple[list[Trial], int]:
    given = [locate(name) for name in options.models]
    planned = [
        (file, ref) for file in files for ref in given or [recall(own, file.reader.label) for own in file.header.models]
    ]
    # Many photos: one to a core, which beats sharing each among the cores.
    workers = min(cores(), 8) if min(len(file.entries) for file in files) >= 4 else 1
    scorers: dict[ModelRef, Scorer] = {}
    trials = []
    for file, ref in planned:
        if ref not in scorers:
            scorers[ref] = Scorer(ref, options.backend, options.device, max(1, cores() // workers))
        classes = scorers[ref].predictor.spec.names
        target = names.require(
            file.settings["target"] if file.settings["goal"] == "fabricate" else names.PERSON, classes, ref.name
        )
        labels = Labels(options.labels, numbering(classes)) if options.labels else None
        if labels:
            labels.require_any([entry.info["name"] for entry in file.entries])
        trials.append(Trial(file, scorers[ref], target, options, labels))
    return trials, workers if options.backend == "onnx" else 1


def evaluate(sources: Sequence[Path], options: Scoring, outputs: Outputs, notes: Sequence[str] = ()) -> dict[str, Any]:
    check_conf(options.conf)
    conditions = list(dict.fromkeys([Corruption(), *map(corruptions.parse, [*options.corruptions, *options.defences])]))
    with ExitStack() as stack:
        readers = [stack.enter_context(store.read(source, *attacked.KINDS)) for source in dict.fromkeys(sources)]
        unseen = attacked.unseen_photos(options.images, readers)
        trials, workers = _trials([Attacked(reader, unseen) for reader in readers], options)
        weights = [path for trial in trials for path in trial.scorer.ref.files]
        outputs.check([*sources, *options.images, *photos.paths(unseen), *weights, *filter(None, [options.labels])])
        short = [Path(reader.label).name for reader in readers]
        shown = {reader.label: name if short.count(name) == 1 else reader.label for reader, name in zip(readers, short)}
        groups = [trial.rows(conditions, workers, shown[trial.file.reader.label]) for trial in trials]
        commands = history(*(reader.header.commands for reader in readers))
        results: dict[str, Any] = {
            "advtools": advtools.__version__,
            "commands": commands,
            "results": [row for group in groups for row in group],
        }
        results["worst_case"] = tables.worst_cases(results["results"])
        if outputs.report:
            from advtools.report.page import page

            disk.write_text(
                Path(outputs.report),
                page(results, [(t.file, rows[0], t.look) for t, rows in zip(trials, groups)], notes),
            )
    outputs.write(results)
    return results
