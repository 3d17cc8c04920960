from pathlib import Path
from typing import Annotated

from typer import Option

from . import options as o


def sample(
    images: o.Images,
    output: o.Folder,
    victims: Annotated[int, Option(min=0, help="Photos for victims.txt.")] = 1000,
    unseen: Annotated[int, Option(min=0, help="Other photos for unseen.txt.")] = 200,
    guide: Annotated[
        list[str] | None, Option(help="Write the clearest photo of this class to guide-CLASS.txt. Repeatable.")
    ] = None,
    guides: Annotated[int, Option(min=1, help="Guides for each class; the second goes to guide-CLASS-2.txt.")] = 1,
    people: Annotated[bool, Option("--people", help="Take only victims and unseen photos that show people.")] = False,
    labels: o.Labels = None,
    model: Annotated[str | None, Option(help="Choose guides that this model sees clearly.")] = None,
    seed: o.Seed = 0,
) -> dict[str, Path]:
    """Draw seeded, disjoint lists of victims, unseen photos and guides from a data set."""
    from advtools.jobs import sample as job

    return job.sample(
        o.paths(images), Path(output), victims, unseen, o.texts(guide), guides, people, o.optional(labels), model, seed
    )
