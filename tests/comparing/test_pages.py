"""`diff --html` and `report --html`, in a real browser."""

import itertools
import os
import shutil

import pytest

from cachectl import Store
from tests.comparing.support import build, write_log, write_tuning
from tests.fleet.tools import tool
from tests.support import FIXTURES, cachectl

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=\"document.title='ran'\">&amp;{{ 7 }}"
BROWSERS = ("chromium-headless-shell", "chromium", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    name = next(filter(shutil.which, BROWSERS), BROWSERS[0])
    program = tool(name, advice="install Chromium, as .ci/run does")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def view(browser, tmp_path):
    """Runs a command with `--html` and opens its page, which must load nothing else and raise no error."""
    context, problems = browser.new_context(offline=True, viewport={"width": 1200, "height": 800}), []
    path = tmp_path / "page.html"

    def view(*arguments, code=0):
        cachectl(*arguments, "--html", path, code=code)
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri())
        return page

    yield view
    context.close()
    assert problems == []


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def boxes(page, selector):
    return [element.bounding_box() for element in page.locator(selector).all()]


def luminance(page, selector, style):
    colour = page.locator(selector).first.evaluate("(node, style) => getComputedStyle(node)[style]", style)
    red, green, blue = ((int(part) / 255) ** 2.2 for part in colour[4:-1].split(","))
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def assert_readable(page, text, background):
    """In light and dark, and on a phone. `text` and `background` are each a selector and a style."""
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert (luminance(page, "body", "backgroundColor") > 0.5) == (scheme == "light")
        darker, lighter = sorted(luminance(page, *each) for each in (text, background))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_real_slowdowns_come_worst_first_with_their_source(view, corpus):
    page = view("diff", corpus / "gpu", corpus / "gpu-contended", "--fail-if-slower", "10%", code=3)
    assert "2 slowdowns of more than 10%" in page.inner_text(".notice")
    assert texts(page, "summary .ratio") == ["1.23x", "1.11x"]
    worst, second = boxes(page, "summary rect")
    assert worst["x"] == second["x"] and worst["width"] == pytest.approx(1.93 * second["width"], rel=0.03)
    assert not page.is_visible("pre")
    page.click("summary:has-text('another winner')")
    assert page.is_visible("pre") and "buf_dyn_shmem" in texts(page, "ins")[1]
    assert_readable(page, ("summary .ratio", "color"), ("body", "backgroundColor"))


def test_candidates_are_shown_before_and_after(view, tmp_path):
    a = write_tuning(tmp_path / "a", "scale", 4096, {64: 1.0, 128: 3.0, 256: 4.0})
    b = write_tuning(tmp_path / "b", "scale", 4096, {64: None, 128: 2.0, 512: 5.0})
    page = view("diff", a, b)
    page.click("summary")
    rows = [row.locator("td").all_inner_texts()[:3] for row in page.locator(".candidates tr").all()[1:]]
    assert rows == [
        ["BLOCK=128", "3 ms", "winner, 2 ms"],
        ["BLOCK=512", "not timed", "5 ms"],
        ["BLOCK=64", "winner, 1 ms", "failed"],
        ["BLOCK=256", "4 ms", "not timed"],
    ]
    before, after, *_ = boxes(page, ".candidates rect")
    assert before["width"] == pytest.approx(1.5 * after["width"], rel=0.01)


def test_a_thousand_tunings_stay_usable(view, tmp_path):
    for side, size in itertools.product("ab", range(1000)):
        factor = 1 if side == "a" else 1.2 + size / 500
        latencies = {2**power: factor * power for power in range(1, 7)}
        write_tuning(tmp_path / side, f"kernel_{size % 10}", size, latencies)
    page = view("diff", tmp_path / "a", tmp_path / "b")
    ratios = [float(text[:-1]) for text in texts(page, "summary .ratio")]
    assert len(ratios) == 1000 and ratios == sorted(ratios, reverse=True)
    assert sum(int(text.split()[0]) for text in texts(page, ".histogram title")) == 1000
    assert page.locator("summary").nth(4).bounding_box()["y"] < 800  # the worst are on the first screen
    assert os.path.getsize(tmp_path / "page.html") < 4_000_000

    page.fill("input", "KERNEL_7 777")
    assert page.inner_text("output") == "1 of 1000 rows"
    page.locator(".row:not([hidden]) summary").click()
    assert "Left out: 1 slower candidate" in page.inner_text("details[open]")


def test_names_stay_text(view, tmp_path):
    name = MARKUP + "\x1b[2J"
    for run, latency in ((f"a{MARKUP}", 1), ("b", 2)):
        record = {"kwargs": {MARKUP: latency}}
        choice = {"kernel": "m::k", "key": "[1]", "record": record, "latency_ms": latency, "gpu": run}
        chose = (3, "chose", {"name": name, "source": MARKUP, "choice": choice})
        events = [*build(0, name, 1, 2, detail="\ud800" + MARKUP), chose, (3, "warning", {"message": MARKUP})]
        write_log(tmp_path / "root", run, f"{MARKUP}-1-a", *events)
    for command in (("diff", f"run:a{MARKUP}", "run:b"), ("report", f"a{MARKUP}")):
        page = view(*command, "--root", tmp_path / "root")
        assert MARKUP + r"\x1b[2J" in page.inner_text(".row code") and MARKUP in page.title()
        assert page.locator("img").count() == 0


def test_the_timeline_shows_when_each_process_did_what(view, tmp_path):
    root = tmp_path / "root"
    tuning = build(0, "gemm", 10, 70, "triton-autotune", arguments="1024")
    candidates = [event for n in (1, 2, 3) for event in build(n, "gemm", 10 + n, 40 + n, candidate=True)]
    write_log(root, "job", "node-a-11-x", *tuning, *candidates, *build(4, "hangs", 90, None))
    waited = (70, "waited", {"name": "gemm(1024)", "seconds": 50})
    write_log(root, "job", "node-b-22-x", waited, (100, "fetched", {"name": "norm", "seconds": 20}))
    write_log(root, "job", "node-b-33-x", (5, "waited", {"seconds": -1}), (6, "tuned", {"seconds": 1e200}))
    page = view("report", "--root", root)

    assert texts(page, ".process b") == ["node-a, pid 11", "node-b, pid 22"]
    lane = page.locator(".process .lane > svg").first.bounding_box()
    drawn = [
        (title, *(round(100 * (box["x"] + part - lane["x"]) / lane["width"]) for part in (0, box["width"])))
        for title, box in zip(texts(page, ".block title"), boxes(page, ".block rect"), strict=True)
    ]
    assert drawn == [
        ("tuning gemm(1024): 1 min", 10, 70),
        ("compiling 3 x gemm: 32 s", 11, 43),
        ("compiling hangs: never finished", 90, 100),
        ("fetching norm: 20 s", 80, 100),
        ("waiting gemm(1024): 50 s", 20, 70),
    ]
    assert texts(page, ".totals li") == [
        "tuning 1 min",
        "compiling 1 min 30 s",
        "fetching 20 s",
        "waiting 50 s",
    ]
    assert texts(page, ".misses code") == ["gemm, candidates", "gemm(1024)", "hangs"]
    page.fill("input", "autotune")
    assert texts(page, ".row:not([hidden]) code") == ["gemm(1024)"]
    assert_readable(page, (".block text", "fill"), (".block rect", "fill"))


def test_a_real_run_of_the_first_release_has_a_page(view, tmp_path):
    shutil.copytree(FIXTURES / "formats/runs-v1", tmp_path / "root/.cachectl/runs")
    report = Store(tmp_path / "root").report()
    page = view("report", "--root", tmp_path / "root")
    totals = dict(text.split()[:2] for text in texts(page, ".totals li"))
    expected = {activity: seconds for activity, seconds in report["seconds"].items() if seconds}
    assert {activity: float(text) for activity, text in totals.items()} == pytest.approx(expected, rel=0.05)
    assert sum(map(int, texts(page, ".misses td:nth-child(3)"))) == len(report["misses"]) > 0


def test_empty_results_say_so(view, tmp_path):
    root = write_tuning(tmp_path / "root", "scale", 1, {64: 1.0})
    write_log(root, "idle", "host-1-a")
    assert "Nothing differs" in view("diff", root, root).inner_text("body")
    assert "Nothing missed the cache." in view("report", "--root", root).inner_text("body")


def test_a_forgotten_file_name_overwrites_nothing(bundle, tmp_path):
    other = shutil.copy(bundle, tmp_path / "other.parquet")
    assert "is not a page" in cachectl("diff", bundle, "--html", other, code=2).err
    assert other.read_bytes() == bundle.read_bytes()
    assert "takes the file" in cachectl("diff", bundle, "--html", "--json", code=2).err
    assert (
        "missing/page.html" in cachectl("diff", bundle, "--html", tmp_path / "missing/page.html", code=1).err
    )
