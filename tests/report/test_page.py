import csv
import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from toys import RED, picture, save

from advtools import stages

NASTY = "=<img src=x onerror=alert(1)>[red]|{{7*7}}"


@pytest.fixture
def opened():
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        assert not os.environ.get("ADVTOOLS_ASSETS"), "the full suite needs chromium on PATH"
        pytest.skip("no chromium on PATH")
    with sync_playwright() as playwright:
        page, requests = (
            playwright.chromium.launch(executable_path=browser).new_page(viewport={"width": 420, "height": 800}),
            [],
        )
        page.on("request", lambda request: requests.append(request.url))

        def show(path):
            page.goto(path.as_uri())
            assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
            assert page.evaluate("document.documentElement.scrollWidth") <= 420
            return page

        yield show


def test_the_page_shows_everything_and_names_stay_text(made, tmp_path, cli, opened):
    photos = [
        save(tmp_path / f"{NASTY}.png", picture(1)),
        save(tmp_path / "green.png", picture(2) * np.uint8([0, 1, 0])),
    ]
    file = tmp_path / f"{NASTY}.h5"
    cli("attack", *photos, "--attention", made.attention, "--model", made.model, "--steps", 20, "-o", file)
    outputs = ["--report", tmp_path / "r.html", "--csv", tmp_path / "r.csv", "--markdown", tmp_path / "r.md"]
    assert NASTY in cli("evaluate", file, "--model", made.model, *outputs).out
    page = opened(tmp_path / "r.html")
    assert f"report a {RED} that is not there in 1 of 2" in page.inner_text("#summary")
    assert NASTY in page.inner_text("#photos")
    assert "advtools attack" in page.inner_text("#commands")
    assert (page.locator(".fooled").count(), page.locator(".held").count(), page.locator("img[src=x]").count()) == (
        1,
        1,
        0,
    )
    assert (
        page.evaluate(
            "Promise.all([...document.images].map(i => (i.loading = 'eager', i.decode()))).then(a => a.length)"
        )
        == 8
    )
    assert next(csv.DictReader((tmp_path / "r.csv").open()))["file"] == f"'{NASTY}.h5"
    assert r"=\<img src=x onerror=alert(1)\>\[red\]\|" in (tmp_path / "r.md").read_text()


def test_clothes_and_styles_are_shown(made, tmp_path, opened):
    stages.evaluate(made.hidden, "toys:People", report=tmp_path / "r.html")
    text = opened(tmp_path / "r.html").inner_text("body")
    assert all(words in text for words in ("miss 2 of 2", "Clothes that may change", "Style: "))


def test_a_thousand_photos_make_a_small_page(made, tmp_path, opened):
    for seed in range(1000):
        save(tmp_path / f"photos/{seed}.png", picture(100 + seed, (24, 32)))
    stages.evaluate(made.universal, made.model, images=tmp_path / "photos", report=tmp_path / "r.html")
    page = opened(tmp_path / "r.html")
    assert page.locator("#photos tbody tr").count() == 1000 and page.locator("img").count() < 40
    assert (tmp_path / "r.html").stat().st_size < 3_000_000
