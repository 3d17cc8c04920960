"""The stage `audit`: the other stages in turn, at a size that fits a time budget."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from advtools import names
from advtools.files import disk, photos, store
from advtools.files.labels import Labels, numbering
from advtools.files.output import locked
from advtools.jobs import clothes, fabricate, hide
from advtools.jobs.evaluate import Scoring, evaluate
from advtools.jobs.plan import plan, remembered, step_seconds
from advtools.jobs.sample import Seer, shuffled, slug, write_list
from advtools.models.load import load
from advtools.models.locate import locate
from advtools.models.memo import Scorer
from advtools.progress import log
from advtools.report.outputs import Outputs
from advtools.settings import Fabrication, Hiding, Runtime
from advtools.transforms import corruptions

BUDGETS = (1, 2, 4, 8)
UNIVERSAL_EPS = 16
USUAL_TARGETS = ("dog", "car", "stop sign")


def audit(
    model: str,
    images: Sequence[Path],
    folder: Path,
    seconds: float,
    targets: Sequence[str],
    budgets: Sequence[int],
    scoring: Scoring,
    report: Path | None,
) -> dict[str, Any]:
    start, ref, entries = time.monotonic(), locate(model), photos.collect(images)
    net, order = load(ref, scoring.device), shuffled(entries, scoring.seed)
    classes, defences = names.real(net.spec.names), tuple(corruptions.parse(name).name for name in scoring.defences)
    usual = [own for name in USUAL_TARGETS if (own := names.find(name, classes))]
    wanted = list(dict.fromkeys([names.require(name, classes, ref.name) for name in targets] or usual or classes[:3]))
    if scoring.labels:
        Labels(scoring.labels, numbering(net.spec.names)).require_any([entry.info["name"] for entry in entries])
    outputs = Outputs(json=folder / "results.json", report=report or folder / "report.html")
    outputs.check([*images, *photos.paths(entries), *ref.files, *filter(None, [scoring.labels])])
    runtime, knows_people = (
        Runtime(device=scoring.device, backend="torch" if scoring.backend == "torch" else None),
        names.find(names.PERSON, classes) is not None,
    )

    with locked(folder / "plan.json"):
        key = disk.digest(
            [ref.key, photos.fingerprint(entries), seconds, wanted, list(budgets), scoring.seed, defences]
        )
        fixed = (bool(targets), bool(budgets))
        size = remembered(
            folder / "plan.json",
            key,
            lambda: plan(
                seconds, step_seconds(net), net.local, wanted, sorted(set(budgets or BUDGETS)), fixed, knows_people
            ),
        )
        common: dict[str, Any] = {"conf": scoring.conf, "seed": scoring.seed, "defences": defences}
        victims = fabricate.Sources([write_list(folder / "victims.txt", order[: size.photos])], models=[model])
        notes = [
            (
                f"Of the {len(entries)} photos given, {min(size.photos, len(order))} were attacked one by one, to "
                f"fit {seconds / 60:g} minutes."
            )
        ]
        if broken := [entry.info["name"] for entry in entries if entry.shape is None]:
            notes.append(f"{len(broken)} photos cannot be read: {', '.join(broken[:10])}.")
        taken: dict[tuple[str, int], list[int]] = {}  # each photo's steps, by class and budget

        def attack(target: str, eps: int, output: Path) -> None:
            limit = size.limit(taken.get((target, 2 * eps), ()))
            fabricate.attack(victims, Fabrication(target=target, eps=eps, steps=limit, **common), runtime, output)
            with store.read(output) as reader:
                taken[target, eps] = [entry.info["steps"] for entry in reader.entries if entry.shape]
            if count := taken[target, eps].count(limit):
                notes.append(
                    f"For a {target} at eps {eps}, {count} of the photos used all {limit} steps: given more time, an "
                    "attacker may do better."
                )

        attacks: list[tuple[str, Callable[[Path], None]]] = [
            (f"{number}-{slug(target)}-eps{eps}", partial(attack, target, eps))
            for number, target in enumerate(size.targets, 1)
            for eps in reversed(size.budgets)
        ]
        stages, later = dict(attacks[: len(size.budgets)]), dict(attacks[len(size.budgets) :])

        held_out, unseen = min(size.unseen, (len(order) + 1) // 2), []
        if len(order) > 1:
            unseen = [write_list(folder / "unseen.txt", order[:held_out])]
            fit = replace(victims, images=[write_list(folder / "fit.txt", order[held_out:][:200])])
            settings = Fabrication(target=size.targets[0], eps=UNIVERSAL_EPS, steps=size.universal_steps, **common)
            stages["universal"] = partial(fabricate.universal, fit, settings, runtime)
            if size.universal_steps < 200:
                notes.append(
                    f"The fixed pattern had only {size.universal_steps} steps of fitting: given more time, an "
                    "attacker would do better."
                )
        else:
            notes.append(
                "The fixed pattern was not tested: it needs one photo to be fitted on and another to be tried on."
            )

        seer = Seer(None, Scorer(ref, scoring.backend, scoring.device), order)
        if people := list(islice(filter(seer.has_people, order[: 10 * size.people + 20]), size.people)):
            hiding = Hiding(steps=size.clothes_steps, **common)
            stages["clothes-attack"] = partial(
                _clothing, write_list(folder / "people.txt", people), model, hiding, runtime
            )
        else:
            notes.append(
                "The clothing attack was not run: the model "
                f"{'found no people' if knows_people else 'has no class for people'}."
            )

        files = []
        for name, run in (stages | later).items():
            # Each kind of attack runs at least once; further classes give way to the clock.
            if name in later and time.monotonic() - start > 0.85 * seconds and not (folder / f"{name}.h5").exists():
                notes.append(f"Not run, for lack of time: {name}.")
                continue
            log.info("audit: %s", name)
            run(folder / f"{name}.h5")
            files.append(folder / f"{name}.h5")
        results = evaluate(files, replace(scoring, models=[model], images=unseen), outputs, notes=notes)
    log.info("the report is %s", outputs.report)
    return results


def _clothing(people: Path, model: str, settings: Hiding, runtime: Runtime, output: Path) -> None:
    parsed, styled = output.with_name("clothes.h5"), output.with_name("styled.h5")
    clothes.parse_clothes([people], None, runtime, parsed)
    clothes.select_style(parsed, None, "nearest", None, "tuned", settings.seed, runtime, styled)
    hide.eot_attack(styled, [model], settings, runtime, output)
