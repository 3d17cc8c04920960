"""Whether a row of results can be trusted, and the release gate."""

from collections.abc import Sequence
from typing import Any

from advtools.errors import AdvtoolsError, GateError

type Row = dict[str, Any]


def doubts(row: Row) -> list[str]:
    found = []
    if row["no_gradient"]:
        found.append(
            f"The gradient was zero or not finite on {row['no_gradient']} photos: a low success rate does not "
            "show robustness."
        )
    if not row["clean_objects"]:
        found.append(
            f"The model finds no {'people' if row['goal'] == 'hide' else 'objects'} in the clean photos: check "
            "the model and the photos."
        )
    if row["goal"] == "fabricate" and not row["success"]["of"]:
        found.append(f"Every photo shows a {row['target']} already, so no attack could be counted.")
    sampled = [photo for photo in row["images"] if photo.get("noise") is not None and not photo.get("already")]
    attack, noise = (sum(photo[key] for photo in sampled) for key in ("success", "noise"))
    if sampled and noise >= attack and row["method"] != "noise":
        meaning = (
            "the attack adds nothing to it" if noise else "either the model is robust here or the attack is too weak"
        )
        found.append(
            f"Random noise does as well as the attack ({noise} against {attack} of {len(sampled)} photos): {meaning}."
        )
    if row["defence"] and not row["adapted"]:
        found.append(
            f"The attack did not know of {row['corruption']}, which overrates that defence: attack again with "
            f"--defence {row['corruption']}."
        )
    return found


def gate(rows: Sequence[Row], limit: float) -> None:
    """Raise if any row's success is above the limit, or if a pass would prove nothing.

    Where an attack was adapted to a defence that is being scored, the undefended model is not the one released.
    """
    defended = {(row["file"], row["model"]) for row in rows if row["defence"] and row["adapted"]}
    rows = [row for row in rows if row["corruption"] != "none" or (row["file"], row["model"]) not in defended]
    worst = max(rows, key=lambda row: row["success"]["rate"] or 0)
    if (worst["success"]["rate"] or 0) > limit:
        raise GateError(
            f"{worst['success']['rate']:.1%} of the attacks in {worst['file']} succeed on {worst['model']}, "
            f"above the limit of {limit:.1%}"
        )
    if unsound := next((row for row in rows if row["no_gradient"] or not row["success"]["of"]), None):
        raise AdvtoolsError(f"the gate cannot be judged: {unsound['warnings'][0]}")
