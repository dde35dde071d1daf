"""The page as Chromium shows it."""

import os

import pytest

import packtrain
from tests.support.runs import metrics_of
from tests.tools.report.folders import GIB, steps, write_run, write_run_full_of

MARKUP = "\"'></title></style></script></svg><img src=beacon.png><script>window.ran = 1</script>{{ 7 * 7 }}&amp;"


def test_markup_in_a_run_stays_text(tmp_path, report, tab):
    name = '"><img src=beacon.png onerror="window.ran = 1">'
    census = "[...document.querySelectorAll('*')].map((node) => [node.tagName, ...node.getAttributeNames()])"
    other = write_run(tmp_path / "other", steps(3))
    tab.open(report(write_run_full_of("zzz", tmp_path / "plain"), other))
    plain, places = tab.evaluate(census), tab.texts("html")[0].count("zzz")
    tab.open(page := report(write_run_full_of(f"zzz{MARKUP}", tmp_path / name), other))
    assert sorted(tab.evaluate(census)) == sorted(plain)
    assert tab.texts("html")[0].count(MARKUP) == places > 10
    assert tab.texts(".summary .name") == [name, "other"]
    assert (tab.evaluate("window.ran"), tab.requests, tab.complaints) == (None, [page.as_uri()], [])


def test_the_policy_would_stop_markup_that_slipped_through(tmp_path, report, tab):
    page = report(write_run(tmp_path / "run", steps(3)))
    (tmp_path / "beacon.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="5" height="5"/>')
    slipped = page.read_text().replace("<main>", "<main><img src=beacon.svg><script>window.ran = 1</script>")
    for text, effects in {slipped: [None, 0], slipped.replace("Content-Security-Policy", "none"): [1, 5]}.items():
        page.write_text(text)
        tab.open(page)
        assert tab.evaluate("[window.ran, document.images[0].naturalWidth]") == effects


def test_invisible_and_undecodable_characters_are_spelled_out(tmp_path, report, tab):
    name = os.fsdecode(b"caf\xe9")
    tab.open(report(write_run_full_of(f"{name}\u202e\0", tmp_path / name)))
    assert tab.texts("h1") == [r"caf\udce9"]
    assert tab.texts(".message")[0] == r"caf\udce9\u202e\x00"


@pytest.mark.parametrize("width", [380, 1000, 1400])
@pytest.mark.parametrize("count", [1, 3])
def test_nothing_is_wider_than_the_window_or_its_card(tmp_path, report, tab, width, count):
    tab.open(report(*(write_run_full_of(f"{n}{'W' * 300}", tmp_path / f"{n}{'W' * 200}") for n in range(count))), width)
    too_wide = "[...document.querySelectorAll('html, .card')].filter((node) => node.scrollWidth > node.clientWidth)"
    assert tab.evaluate(f"{too_wide}.map((node) => node.outerHTML.slice(0, 80))") == []


def test_the_colours_follow_the_system(tmp_path, report, tab):
    page = report(write_run(tmp_path / "run", steps(3)))
    brightness = r"['color', 'backgroundColor'].map((key) => +getComputedStyle(document.body)[key].match(/\d+/)[0])"
    for scheme, sign in {"light": 1, "dark": -1}.items():
        tab.open(page, scheme=scheme)
        ink, paper = tab.evaluate(brightness)
        assert sign * (paper - ink) > 180


def test_pointing_reads_out_that_step_of_every_run(tmp_path, report, tab):
    tab.open(report(write_run(tmp_path / "long", steps(10)), write_run(tmp_path / "short", steps(2))))
    box = tab.evaluate("document.querySelector('.plot .rule').getBoundingClientRect().toJSON()")
    tab.call("Input.dispatchMouseEvent", type="mouseMoved", x=box["x"] + 0.4 * box["width"], y=box["y"] - 20)
    assert tab.texts("[data-readout]")[:3] == ["0.5", "\N{EN DASH}", "1.5"]
    tab.call("Input.dispatchMouseEvent", type="mouseMoved", x=0, y=0)
    assert tab.texts("[data-readout]")[:3] == ["0.2", "1", "1.5"]


def test_a_comparison_puts_the_settings_that_differ_first(tmp_path, report, tab):
    first = write_run(tmp_path / "a/run", steps(4), settings={"beta": 1, "seed": 1})
    second = write_run(tmp_path / "b/run", steps(8), settings={"beta": 1.0, "seed": 2, "lora_r": 8})
    tab.open(report(first, second))
    assert tab.texts(".summary [data-title='Last loss']") == ["0.5", "0.25"]
    cells = ["a/run", "b/run", "lora_r", "\N{EN DASH}", "8", "seed", "1", "2", "method", "sft", "beta", "1"]
    assert tab.texts(":is(#differences, #settings) :is(.name, tbody th, td, dt, dd)") == cells
    strokes = "[...document.querySelector('.plot').querySelectorAll('.line')].map((n) => getComputedStyle(n).stroke)"
    assert len(set(tab.evaluate(strokes))) == 2


def test_events_are_marked_also_beyond_the_last_step_and_memory_is_shown_by_part(tmp_path, report, tab):
    process = {"pid": 41, "owner": None, "name": "python", "bytes": None}
    parts = {"weights": GIB, "activations": 4 * GIB}
    memory = {"request_bytes": 2 * GIB, "free_bytes": None, "parts": parts, "other_processes": [process]}
    events = [{"kind": "out_of_memory", "step": 20, "memory": memory}, {"kind": "novel", "step": 5, "time": None}]
    tab.open(report(write_run(tmp_path / "run", steps(10), events, plan=None)))
    assert tab.texts(".kind") == ["out of memory", "novel"]
    assert tab.texts(".memory") == ["asked for 2 GiB activations 4 GiB weights 1 GiB python (pid 41) unknown"]
    marks, plot = (
        tab.evaluate(f"document.querySelector('.plot {part}').getBoundingClientRect().toJSON()")
        for part in ("use", ".rule")
    )
    assert (marks["left"], marks["right"]) == pytest.approx((plot["left"] + plot["width"] / 4, plot["right"]), abs=7)


@pytest.mark.parametrize(
    ("metrics", "selector", "text"),
    [
        (None, ".notice", "run: metrics.jsonl has no step yet. Report again after the first."),
        ([{"step": 1, "loss": None, "share_of_peak": None}], ".gap", "not finite at step 1"),
        (steps(1), "[data-title=Steps]", "1 of 9"),
    ],
)
def test_a_run_that_has_barely_begun_says_so(tmp_path, report, tab, metrics, selector, text):
    tab.open(report(write_run(tmp_path / "run", metrics, total_steps=9)))
    assert (tab.texts(selector), tab.complaints) == ([text], [])


def test_a_real_run_shows_its_own_numbers(tmp_path, model_folder, report, tab):
    pairs = [{"prompt": f"Count to {n}.", "chosen": " one two", "rejected": " no"} for n in range(8)]
    packtrain.dpo(model=model_folder, data=pairs, output_dir="run", max_steps=3, batch_size=2, eval_fraction=0.25)
    tab.open(report("run"))
    last = metrics_of(tmp_path / "run")[-1]
    shown = [float(text) for text in tab.texts("[data-readout]")[:3]]
    assert shown == pytest.approx([last["loss"], last["eval_loss"], last["grad_norm"]], rel=1e-3)
    assert "rewards/margins" in tab.texts("#method h3")
    assert "rows read8" in tab.texts("#data dl div")
    assert (tab.texts(".summary .status"), tab.texts(".notice"), tab.complaints) == (["finished", "kept"], [], [])
