"""A stray quote never swallows rows, and a quoted cell stays one cell."""

import csv
import gzip
import io
import os
import random
import threading

import pytest

from packtrain import UsageError
from packtrain.data.readers.streams import HEAD_BYTES
from tests.support.data import rows_of, source_of

HEADER = ["question", "answer", "topic"]


def tides(count, width=2):
    return [[f"When is tide {number}?", f"At {number % 24} sharp", "sea"][:width] for number in range(count)]


def joined(rows, separator):
    """As a program writes it that knows nothing of quoting."""
    return "".join(separator.join(row) + "\n" for row in [HEADER[: len(rows[0])], *rows])


def written(rows, separator, quoting=csv.QUOTE_MINIMAL):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([HEADER[: len(rows[0])], *rows])
    return text.getvalue()


def cells_of(path, **options):
    return [list(row.values()) for row in rows_of(path, **options)]


@pytest.mark.parametrize("seed", range(30))
def test_a_stray_quote_anywhere_gives_all_rows_of_a_tsv_and_its_line_in_a_csv(file, seed):
    draw = random.Random(seed)
    width = draw.choice([2, 3])
    rows = tides(300, width)
    opens = draw.randrange(290)
    opening, closing = rows[opens], rows[opens + draw.choice([1, 2, 9])]
    column = draw.randrange(width)
    opening[column] = '"' + opening[column]
    closing[draw.randrange(width)] += '"'
    assert cells_of(file(joined(rows, "\t"), "a.tsv")) == rows
    with pytest.raises(UsageError, match=f"line {opens + 2}: a quote opens a cell that ends only on line"):
        list(source_of(file(joined(rows, draw.choice(",;|"))), skip_bad_rows=True).rows())


def test_a_stray_quote_far_into_a_compressed_pipe(tmp_path):
    rows = [[question, answer + " and so on" * 30] for question, answer in tides(1500)]
    rows[1200][1] = '"Nobody knows'
    rows[1204][1] = 'The chart is 30"'
    assert joined(rows, "\t").index('"') > HEAD_BYTES
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[gzip.compress(joined(rows, "\t").encode())], daemon=True).start()
    assert cells_of(pipe) == rows


@pytest.mark.parametrize("separator", ",\t")
def test_a_stray_quote_among_quoted_cells_is_refused(file, separator):
    rows = [[question, f"{answer}\nor later"] for question, answer in tides(9)]
    by_hand = 'Who?|"Ask, and wait\nHow?|By boat\n\nHow long?|12"\n'.replace("|", separator)
    with pytest.raises(UsageError, match="line 20: a quote opens a cell that ends only on line 23"):
        rows_of(file(written(rows, separator) + by_hand))


@pytest.mark.parametrize("rows", ['q0,a0\nq1,"a1\nq2,\nq3,15"\nq4,a4', 'q0, a0\nq1,"a1\nq2, a2\nq3, 15"\nq4, a4'])
def test_swallowed_rows_may_have_blank_cells_or_spaces(tmp_path, rows):
    (path := tmp_path / "rows.csv").write_text(f"question,answer\n{rows}\n")
    with pytest.raises(UsageError, match="line 3: a quote opens a cell that ends only on line 5"):
        rows_of(path)


def test_in_one_column_a_bare_quote_shows_that_quotes_are_text(file):
    assert cells_of(file('text\n"Ebb\nand flow"\nSlack\n')) == [["Ebb\nand flow"], ["Slack"]]
    with pytest.raises(UsageError, match="line 2: a quote opens a cell"):
        rows_of(file('text\n"Ebb\nA nail of 2"\nA plank of 9"\n'))


def test_a_late_quote_in_a_tsv_decides_for_the_early_ones(file):
    rows = [["Who?", '"Nobody"'], *tides(250), ['"Ahoy," who said?', "She did"]]
    assert cells_of(file(joined(rows, "\t"), "a.tsv")) == rows


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "cell",
    [
        "First the ebb\nthen, slowly, the flood\nand so, again",
        "Dear keeper,\nthe lamp is out,\nplease come",
        "def tide():\n\treturn 6",
        "port,depth\nWick,4\nOban,9",
        "port\tdepth\nWick\t4\nOban\t9",
        "Dear keeper,\nplease come",
        'She said\n"go"\n\nand went',
    ],
    ids=range(7),
)
def test_a_quoted_cell_of_several_lines_is_one_cell(file, separator, cell):
    rows = [*tides(2), ["And then?", cell], [cell, "Quite"], *tides(2)]
    assert cells_of(file(written(rows, separator))) == rows


def test_a_cell_that_could_be_rows_is_read_where_the_file_shows_that_it_quotes(file):
    rows = [["Depths?", "Here they are:\nWick,4\nOban,9"]]
    with pytest.raises(UsageError, match="save the table with every cell quoted"):
        rows_of(file(written(rows, ",")))
    assert cells_of(file(written(rows, ",", csv.QUOTE_ALL))) == rows
    rows += [[question, f"{answer}\nor later"] for question, answer in tides(20)]
    assert cells_of(file(written(rows, ","))) == rows
