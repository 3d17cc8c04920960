import json

import pytest

from advtools.files import store
from advtools.jobs import audit
from advtools.jobs.plan import Plan


def test_an_audit(made, cli, tmp_path, monkeypatch):
    """A blue patch is easy to make at eps 16, and impossible at 8."""
    monkeypatch.setattr(audit, "step_seconds", lambda model: 0.3)
    aim = ["--target", "blue patch", "--eps", 4, "--eps", 8, "--eps", 16]
    command = ["audit", "toys:People", made.people, *aim, "--budget", "120s", "-o", tmp_path]
    first = cli(*command, "--fail-above", 0.1)
    assert first.code == 3 and "Easily fooled" in first.out
    results = json.loads((tmp_path / "results.json").read_text())
    assert {case["smallest_eps"] for case in results["worst_case"]} == {16}
    assert {tuple(case["tried_eps"]) for case in results["worst_case"]} == {(4, 8, 16)}
    assert [row["scored_on"] for row in results["results"]] == [*["attacked"] * 3, "unseen", "attacked"]
    for eps, limit in ((8, 126), (4, 70)):
        with store.read(tmp_path / f"1-blue-patch-eps{eps}.h5") as reader:
            assert [entry.info["steps"] for entry in reader.entries] == [limit] * 3
        assert f"at eps {eps}, 3 of the photos used all {limit} steps" in (tmp_path / "report.html").read_text()
    assert cli(*command).err.count("is up to date") == 7


@pytest.mark.parametrize(
    ("before", "limit"),
    [([], 50), ([5], 50), ([5] * 3, 120), ([5] * 9 + [50], 300), ([5] * 8 + [50, 80], 50), ([30] * 10, 50)],
)
def test_more_steps_follow_only_an_easy_budget_on_enough_photos(before, limit):
    assert Plan(["dog"], [1, 2, 4, 8], 10, 50, 0, 0, 0, 0).limit(before) == limit
