"""Class names, matched across models and data sets."""

import difflib
import functools
import re
from collections.abc import Sequence

from advtools.errors import InputError

COCO = tuple(
    name.replace("_", " ")
    for name in """person bicycle car motorcycle airplane bus train truck boat traffic_light fire_hydrant stop_sign
    parking_meter bench bird cat dog horse sheep cow elephant bear zebra giraffe backpack umbrella handbag tie suitcase
    frisbee skis snowboard sports_ball kite baseball_bat baseball_glove skateboard surfboard tennis_racket bottle
    wine_glass cup fork knife spoon bowl banana apple sandwich orange broccoli carrot hot_dog pizza donut cake chair
    couch potted_plant bed dining_table toilet tv laptop mouse remote keyboard cell_phone microwave oven toaster sink
    refrigerator book clock vase scissors teddy_bear hair_drier toothbrush""".split()  # noqa: SIM905
)
PERSON = "person"
_SYNONYMS = {
    "motorbike": "motorcycle",
    "motor": "motorcycle",
    "bike": "bicycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "tvmonitor": "tv",
    "pedestrian": PERSON,
    "people": PERSON,
    "teddy": "teddybear",
    "hairdryer": "hairdrier",
}


def plain(name: str) -> str:
    """A name without case, spaces, `_` or `-`."""
    return re.sub(r"[\s_-]+", "", name.casefold())


@functools.cache
def canonical(name: str) -> str:
    """The spelling under which two data sets' names for one class are equal."""
    return _SYNONYMS.get(plain(name), plain(name))


def real(names: Sequence[str]) -> list[str]:
    """The names that are classes, not the background or a gap in the numbering."""
    return [name for name in names if plain(name) not in ("n/a", "background", "")]


def find(name: str, names: Sequence[str]) -> str | None:
    """`names`' own spelling of a class. A list that has both `bike` and `bicycle` keeps them apart."""
    return next((n for key in (str, plain, canonical) for n in real(names) if key(n) == key(name)), None)


def require(name: str, names: Sequence[str], owner: str) -> str:
    if (found := find(name, names)) is not None:
        return found
    spelled = {plain(n): n for n in real(names)}
    nearest = [spelled[key] for key in difflib.get_close_matches(plain(name), spelled, 4, 0)]
    raise InputError(f"{owner} has no class '{name}'; the nearest names are: {', '.join(nearest)}")
