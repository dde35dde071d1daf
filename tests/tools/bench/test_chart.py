from xml.etree import ElementTree

import pytest

from benchmarks import chart, headline


def test_a_gap_is_between_the_means_of_every_window():
    found = chart.gaps([2, 2, 5, 1], [1, 3, 3, 5], window=2)
    assert found == pytest.approx({2: 0, 3: 1 / 6, 4: -1 / 4})


@pytest.mark.parametrize("factor", [1, 0.99, 1.3])
def test_the_curves_and_the_gap_lie_inside_the_picture(factor):
    reference = [10 / step**0.2 for step in range(1, 301)]
    picture = ElementTree.fromstring(chart.draw({chart.REFERENCE: reference, "bf16": [factor * x for x in reference]}))
    _, _, width, height = map(float, picture.get("viewBox").split())
    lines = [
        [tuple(map(float, p.split(","))) for p in e.get("points").split()] for e in picture.iterfind("{*}polyline")
    ]
    assert list(map(len, lines)) == [281] * 3
    assert all(0 < x < width and 0 < y < height for line in lines for x, y in line)
    assert lines[0][0][1] < lines[0][-1][1]  # a falling loss goes down the page


def test_the_readmes_chart_is_drawn_from_the_documented_figures():
    assert headline.TARGET.read_text() == headline.draw(), "run: python benchmarks/headline.py"
    rows = (headline.TARGET.parents[1] / "performance.md").read_text().replace("*", "").splitlines()
    for bar in headline.BARS:
        assert any(f"| {bar.speed} |" in row for row in rows), bar
        assert all(any(f"| {gib}, " in row for row in rows) for gib in (bar.gib, bar.peers_gib)), bar
