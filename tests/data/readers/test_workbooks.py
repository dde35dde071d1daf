"""A sheet gives the same rows as its CSV."""

import datetime
import re
import shlex
import zipfile
from pathlib import Path

import openpyxl
import pytest

from packtrain import UsageError, sft
from packtrain.data.readers.containers import XLS_MAGIC
from packtrain.data.readers.inputs import recorded
from packtrain.data.sources import open_sources
from tests.support.data import options_of, prepare, rows_of

HEADER = ["question", "answer"]
SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(sheets, name="book.xlsx", hidden=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in (sheets if isinstance(sheets, dict) else {"Quiz": sheets}).items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def rewrite(name, part, old, new):
    with zipfile.ZipFile(name) as archive:
        parts = {each: archive.read(each) for each in archive.namelist()}
    parts[part], count = re.subn(old, new, parts[part])
    assert count
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for each, content in parts.items():
            archive.writestr(each, content)


def answers(data, **options):
    return [row["answer"] for row in rows_of(data, **options)]


def test_values_are_written_as_in_a_csv():
    values = {
        "42": 42.0,
        "0": 0,
        "-1.5": -1.5,
        "0.3": 0.1 + 0.2,
        "0.00001": 1e-5,
        "1234567890123456": 1234567890123456,
        "007": "007",
        "TRUE": True,
        "FALSE": False,
        "2024-02-29": datetime.date(2024, 2, 29),
        "2024-02-29 06:30:00": datetime.datetime(2024, 2, 29, 6, 30),
        "06:30:00": datetime.time(6, 30),
        "30:05:00": datetime.timedelta(hours=30, minutes=5),
        ' "é",\n漢字 ': ' "é",\r\n漢字 ',
        "": None,
    }
    assert answers(save([HEADER, *(["What?", value] for value in values.values())])) == list(values)


def test_a_number_is_written_as_its_format_shows_it():
    shown = {
        "50%": (0.5, "0%"),
        "-7.25%": (-0.0725, "0.00%"),
        "1.50": (1.5, "0.00"),
        "3": (2.5, "0"),
        "007": (7, "000"),
        "$1,200.00": (1200, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)'),
        "0.0 €": (0, "0.0\\ [$€-407]"),
        "0.75": (0.75, "# ?/?"),
    }
    book = openpyxl.load_workbook(save([[None, *HEADER], *([None, "What?", value] for value, _ in shown.values())]))
    for row, (_, number_format) in enumerate(shown.values(), 2):
        book.active.cell(row, 3).number_format = number_format
    book.save("book.xlsx")
    assert answers("book.xlsx") == list(shown)


def test_titles_margins_and_blank_rows_are_as_in_a_csv(file):
    rows = [
        [],
        [None, "Harbour quiz"],
        [],
        [None, "Question", "Answer"],
        [None, "Knots?", 12],
        [None, " "],
        [None, "Why?", "Fog"],
    ]
    expected = rows_of(file(",,\n,Harbour quiz,\n,,\n,Question,Answer\n,Knots?,12\n, ,\n,Why?,Fog\n"))
    assert len(expected) == 2
    assert rows_of(save(rows)) == expected


def test_with_no_header_positions_count_from_column_a():
    name = save([[None, "Knots?", 12], [None, "Why?", "Fog"]])
    expected = [{"1": "", "2": "Knots?", "3": "12"}, {"1": "", "2": "Why?", "3": "Fog"}]
    assert rows_of(name, columns="question=2,answer=3") == expected


@pytest.mark.parametrize(
    ("cell", "message"), [("#DIV/0!", "holds the error #DIV/0!"), ("=6*7", r"is the formula '=6\*7', and the file")]
)
def test_a_cell_with_no_value_is_a_bad_row_only_in_a_column_that_is_used(cell, message):
    name = save([HEADER, ["Knots?", 12], ["Depth?", cell]])
    with pytest.raises(UsageError, match=f"book.xlsx:Quiz, row 3: answer {message}"):
        rows_of(name)
    assert prepare(name, skip_bad_rows=True).summary["dropped"] == {"malformed": 1}
    with pytest.raises(UsageError, match=f"row 2: 2 {message}"):
        rows_of(save([["Knots?"], ["Depth?", cell]]), columns="question=1,answer=2")
    assert rows_of(save([["text", "check"], ["Fog", cell]])) == [{"text": "Fog", "check": cell}]


def test_a_formula_gives_its_stored_result_unless_that_is_a_placeholder():
    name = save([HEADER, ["Depth?", "=6*7"]])
    rewrite(name, SHEET, rb"<v ?/>|<v></v>", b"<v>42</v>")
    assert answers(name) == ["42"]
    rewrite(name, SHEET, rb"<v>42</v>", b"<v>0</v>")
    with pytest.raises(UsageError, match="holds no result"):
        rows_of(name)
    rewrite(name, "xl/workbook.xml", rb'fullCalcOnLoad="1"', b"")
    assert answers(name) == ["0"]


SHEETS = {"Día 1 (new)": [HEADER, ["Knots?", 12]], "Empty": [], "Held": [HEADER, ["Why?", "Fog"]]}


def test_of_several_sheets_one_must_be_chosen_and_the_advice_works():
    with pytest.raises(UsageError, match=r"holds several sheets: Día 1 \(new\), Held, Notes\. Choose one") as refusal:
        rows_of(save({"Notes": [["Ask the keeper"]], **SHEETS}))
    (advised,) = shlex.split(str(refusal.value).partition("as in ")[2])
    assert answers(advised) == answers(recorded(advised)) == ["12"]
    assert answers("book.xlsx:held") == answers("*.xlsx:Held") == ["Fog"]
    assert prepare(advised).summary["fingerprint"] != prepare("book.xlsx:Held").summary["fingerprint"]
    with pytest.raises(UsageError, match="has no 'Other' among its sheets"):
        rows_of("book.xlsx:Other")
    with pytest.raises(UsageError, match="nothing is left to train on"):
        open_sources(options_of("book.xlsx:Held"), "./book.xlsx:held")


def test_a_run_on_two_sheets_resumes(model_folder):
    job = {"model": model_folder, "data": f"{save(SHEETS)}:Día 1 (new)", "output_dir": "run"}
    sft(**job, eval_data="book.xlsx:Held", max_steps=1, lr_scheduler_type="constant")
    assert "eval_loss" in sft(**job, resume=True, max_steps=2)


def test_empty_and_hidden_sheets_need_no_choice():
    assert answers(save(SHEETS, hidden=["Held"])) == ["12"]
    assert answers("book.xlsx:Held") == ["Fog"]
    with pytest.raises(UsageError, match=r"book\.xlsx is empty"):
        rows_of(save([]))


@pytest.mark.parametrize("data", ["d", "d/*.xls?"])
def test_workbooks_in_a_folder_are_read_without_excels_lock_files(data):
    Path("d").mkdir()
    save([HEADER, ["Knots?", 12]], "d/a.xlsx")
    save([HEADER, ["Why?", "Fog"]], "d/b.xlsm")
    Path("d/~$a.xlsx").write_bytes(b"\x06keeper" + bytes(158))
    assert answers(data) == ["12", "Fog"]
    with pytest.raises(UsageError, match="is Excel's lock file"):
        rows_of(["d/a.xlsx", "d/~$a.xlsx"])


def test_a_sheet_that_is_huge_and_nearly_empty_is_refused():
    name = save([HEADER, ["Knots?", 12], ["stray"]])
    rewrite(name, SHEET, rb'<row r="3"><c r="A3"', b'<row r="1000000"><c r="CA1000000"')
    with pytest.raises(UsageError, match="reaches to row 1,000,000 and column 79, and is nearly empty"):
        rows_of(name)


def test_the_limit_on_unpacked_size_counts_padding_and_repeated_text(monkeypatch):
    monkeypatch.setattr("packtrain.data.rows.FREE_EXPANSION", 2**20)
    rewrite(save([HEADER, ["Knots?", 12]], "padded.xlsx"), SHEET, b"<sheetData>", b"<sheetData>" + b" " * 2**23)
    save([HEADER, *[["Knots?", 0]] * 400], "repeated.xlsx")
    rewrite("repeated.xlsx", SHEET, b't="n"', b't="s"')
    with zipfile.ZipFile("repeated.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'a' * 30_000}</t></si></sst>")
    for name in ("padded.xlsx", "repeated.xlsx"):
        with pytest.raises(UsageError, match=f"{name} decompresses to more than"):
            rows_of(name)


def test_what_is_no_whole_workbook_is_refused(file):
    whole = Path(save([HEADER, ["Knots?", 12]])).read_bytes()
    rewrite("book.xlsx", SHEET, b"</sheetData>.*", b"")
    for path in (file(whole[:-200], "cut.xlsx"), file(XLS_MAGIC + bytes(600), "old.xls"), "book.xlsx"):
        with pytest.raises(UsageError, match=r"cannot be read as a workbook.*damaged.*password"):
            rows_of(path)
    with zipfile.ZipFile("files.zip", "w") as archive:
        archive.writestr("a.csv", "text\na\n")
    with pytest.raises(UsageError, match="is a zip archive, and no workbook"):
        rows_of("files.zip")
    with pytest.raises(UsageError, match=r"page\.xlsx is no workbook"):
        rows_of(file("<html>Please sign in</html>", "page.xlsx"))
