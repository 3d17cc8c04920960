"""The stages `attack` and `universal`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from advtools import cluster, names
from advtools.attacks.aim import Aim
from advtools.attacks.context import Statistics
from advtools.attacks.fabricate import Fabricator, noisy
from advtools.attacks.loop import State
from advtools.attacks.phases import phases
from advtools.attacks.tfa import Guide
from advtools.attacks.universal import Universal
from advtools.errors import InputError
from advtools.files import disk, photos, store
from advtools.files.header import Header
from advtools.files.images import Shape
from advtools.files.labels import Labels, numbering
from advtools.files.output import Output, claim
from advtools.files.photos import Entry, Item
from advtools.jobs.each import each_photo, workers_for
from advtools.jobs.guide import attention_picture
from advtools.models import scoring
from advtools.models.contract import Detector
from advtools.models.load import load, record
from advtools.models.locate import ModelRef, locate, recall
from advtools.models.memo import Scorer
from advtools.models.passes import Passes
from advtools.progress import log, track
from advtools.provenance import history
from advtools.report.pictures import thumbnail
from advtools.settings import Fabrication, Preset, Runtime
from advtools.transforms import corruptions

SAVE_EVERY = 10  # seconds between a universal run's checkpoints


@dataclass(frozen=True)
class Sources:
    images: Sequence[Path]
    attention: Sequence[Path] = ()
    models: Sequence[str] = ()
    labels: Path | None = None


@dataclass(frozen=True)
class _Run:
    aim: Aim
    refs: list[ModelRef]
    entries: list[Entry]
    arrays: dict[str, np.ndarray]
    output: Output


def _check(sources: Sources, settings: Fabrication) -> None:
    guided = settings.method == "tfa"
    faults = {
        "--method tfa needs --attention": guided and not sources.attention,
        "give --model and --target, or an --attention file": not sources.attention
        and not (sources.models and settings.target),
        "--box does not go with TFA, whose object appears where the guide has it": guided and settings.box,
        "give one --model for each --attention file, or none": sources.attention
        and len(sources.models) not in (0, len(sources.attention)),
        "--method caa needs --labels, from which it learns which objects go together": settings.method == "caa"
        and not sources.labels,
    }
    if fault := next((message for message, found in faults.items() if found), None):
        raise InputError(fault)


def _guide(reader: store.Reader, preset: Preset, model: Detector) -> Guide:
    with reader.guarded():
        return Guide.restored(reader.arrays, preset, reader.header.settings["layers"], model.device)


@contextmanager
def _prepared(
    kind: str, sources: Sources, settings: Fabrication, runtime: Runtime, output: Path | None
) -> Iterator[_Run]:
    _check(sources, settings)
    settings = replace(settings, defences=tuple(corruptions.parse(name).name for name in settings.defences))
    shard, entries = cluster.parse_shard(runtime.shard), photos.collect(sources.images)
    with ExitStack() as stack:
        readers = [stack.enter_context(store.read(path, "attention")) for path in sources.attention]
        given: list[str | None] = [*sources.models] or [None] * len(readers)
        refs = [recall(r.header.models[0], r.label, name) for r, name in zip(readers, given)] or [
            locate(name) for name in sources.models
        ]
        models = [load(ref, runtime.device, runtime.compile) for ref in refs]
        asked = [
            *([settings.target] if settings.target else []),
            *(reader.header.settings["target"] for reader in readers),
        ]
        if len({names.canonical(name) for name in asked}) > 1:
            raise InputError(f"the target and the attention files must agree on one class, not {' and '.join(asked)}")
        targets = [names.require(asked[0], model.spec.names, ref.name) for model, ref in zip(models, refs)]
        aim = Aim(replace(settings, target=targets[0]), models, targets)
        inputs = {"photos": photos.fingerprint(entries)} | {
            f"attention {i}": r.header.fingerprint() for i, r in enumerate(readers)
        }
        facts, arrays = asdict(aim.settings) | {"goal": "fabricate"}, {}

        if settings.method == "tfa":
            guides = [_guide(reader, settings.preset, model) for reader, model in zip(readers, models)]
            # Every model's object goes where the first one's does.
            aim = replace(aim, guides=[replace(guide, centre=guides[0].centre) for guide in guides])
            guide, first = readers[0].entries[0].load(), readers[0]
            facts |= {
                "guide": guide.name,
                "mode": first.header.settings["mode"],
                "layers": first.header.settings["layers"],
            }
            arrays["attention"] = thumbnail(attention_picture(guide, first.header, first.arrays))
        if settings.method == "caa" and sources.labels:
            labels = Labels(sources.labels, numbering(models[0].spec.names))
            aim, inputs["labels"] = replace(aim, statistics=Statistics.of(labels.all(), targets[0])), labels.sha256()
            if aim.statistics and not aim.statistics.companions:
                raise InputError(
                    f"no {targets[0]} in {sources.labels} shares a photo with another object, so CAA has no context"
                )
        if kind == "universal":
            facts["batch_size"] = runtime.batch_size
        commands, records = (
            history(*(r.header.commands for r in readers)),
            [record(*pair) for pair in zip(refs, models)],
        )
        header = Header(kind, facts, records, inputs, len(entries), list(shard), commands, str(models[0].device))
        header = replace(header, reads=[disk.file_digest(reader.path) for reader in readers])
        used = [*sources.images, *photos.paths(entries), *sources.attention, *(f for ref in refs for f in ref.files)]
        out = stack.enter_context(claim(output, header, [*used, *([sources.labels] if sources.labels else [])]))
        yield _Run(aim, refs, entries, arrays, out)


def default_batches(aim: Aim) -> tuple[int, int]:
    """Photos in a step on their windows, and on the whole. On a CPU only small networks gain from batches."""
    on_gpu = aim.models[0].device.type == "cuda"
    if not all(model.small for model in aim.models):
        return (8, 8) if on_gpu else (1, 1)
    if not aim.quick:
        return (64, 64) if on_gpu else (4, 4)
    return (256, 64) if on_gpu else (10, 1)


def attack(sources: Sources, settings: Fabrication, runtime: Runtime, output: Path | None) -> None:
    with _prepared("adversarial", sources, settings, runtime, output) as run:
        if run.output.up_to_date():
            return
        workers = workers_for(run.aim.models, runtime, len(run.output.header.indices))
        threads = max(1, torch.get_num_threads() // workers)
        device = run.aim.models[0].device.type
        # On a GPU torch checks a whole batch at once, where ONNX Runtime would plan anew for each photo's shape.
        backend = runtime.backend or ("torch" if device == "cuda" else "onnx")
        maps = run.aim.quick and not all(phase.whole for phase in phases(run.aim))
        scorers = [Scorer(ref, backend, runtime.device, threads, maps) for ref in run.refs]
        size, most = (runtime.batch_size,) * 2 if runtime.batch_size else default_batches(run.aim)
        # TFA may read any layer, which takes torch's hooks.
        delegates = maps and (device, backend, settings.method) == ("cpu", "onnx", "direct")
        passes = [Passes.of(scoring.body(ref), threads) for ref in run.refs if delegates]
        fabricate = Fabricator(run.aim, [scorer.predictor for scorer in scorers], most, passes)

        def order(shape: Shape) -> tuple[Shape, Shape]:
            return run.aim.models[0].spec.resize.frame(shape).canvas, shape

        def work(items: list[Item], pixels: list[np.ndarray]) -> list[Item]:
            hashes = [item.info["sha256"] for item in items]
            surveys = list(zip(*(scorer.survey(hashes, pixels, settings.conf) for scorer in scorers)))
            results = []
            for item, attempt in zip(items, fabricate(pixels, surveys, [item.rng(settings.seed) for item in items])):
                if not attempt.gradient:
                    log.warning("%s: the gradient is zero or not finite, so a failure proves nothing", item.name)
                info = {
                    "box": fabricate.box(attempt.shape).tolist(),
                    "steps": attempt.steps,
                    "gradient": attempt.gradient,
                }
                results.append(item.plus(info, delta=photos.difference(attempt.photo, attempt.victim.photo)))
            return results

        each_photo(
            run.output, run.entries, work, "attacking", size, run.arrays, workers, order if run.aim.quick else None
        )


def universal(sources: Sources, settings: Fabrication, runtime: Runtime, output: Path | None) -> None:
    with _prepared("universal", sources, settings, runtime, output) as run:
        if run.output.up_to_date():
            return
        # A photo whose header is sound may still be cut short, and must not end the run when it is drawn.
        usable = {item.index for item, _ in photos.readable(run.entries)}
        if not (entries := [entry for entry in run.entries if entry.index in usable]):
            raise InputError("none of the photos can be read")
        shapes = [entry.shape for entry in entries if entry.shape]
        fitter = Universal(run.aim, shapes, lambda number: entries[number].load().pixels(), runtime.batch_size)
        if settings.method == "noise":
            grey = np.full((*fitter.size, 3), 128, np.uint8)
            pattern, healthy = (
                np.sign(noisy(grey, 1, np.random.default_rng(settings.seed)) - 128.0) * settings.eps,
                True,
            )
        else:
            pattern, healthy = _fit(fitter, run.output)
        if not healthy:
            log.warning("the gradient is zero or not finite, so a failure proves nothing")
        placed = fitter.placement.to_json()
        run.output.header = replace(
            run.output.header, results={"placement": placed, "gradient": healthy, "steps": fitter.steps}
        )
        items = (entry.load() if entry.index in usable else photos.decoded(entry.load())[0] for entry in run.entries)
        run.output.finish(run.arrays | {"delta": pattern.astype(np.int16)}, items)


def _fit(fitter: Universal, output: Output) -> tuple[np.ndarray, bool]:
    state, device, saved_at = None, fitter.aim.models[0].device, time.monotonic()
    if (saved := output.state()) is not None:
        variable, *memory = torch.from_numpy(saved["tensors"]).to(device)
        state = State(int(saved["step"][0]), variable, memory)
        log.info("resuming at step %d of %d", state.step, fitter.steps)
    cluster.barrier()  # all have read the same checkpoint

    with track("fitting", fitter.steps - (state.step if state else 0)) as advance:

        def after_step(now: State) -> None:
            nonlocal saved_at
            advance(1)
            if time.monotonic() - saved_at > SAVE_EVERY and now.step < fitter.steps:
                output.save_state(
                    {"step": np.array([now.step]), "tensors": torch.stack([now.variable, *now.memory]).cpu().numpy()}
                )
                saved_at = time.monotonic()

        outcome = fitter.fit(state, after_step)
    healthy = bool(cluster.total(torch.tensor([float(outcome.gradient[0])])))
    return outcome.variable[0].round().permute(1, 2, 0).cpu().numpy(), healthy
