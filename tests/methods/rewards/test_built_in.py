import json
from fractions import Fraction

import numpy as np
import pytest

from packtrain import UsageError
from packtrain.methods.rl.rewards.answers import expected_number, final_number
from tests.methods.rewards.calls import rows_of, scored
from tests.support.real import public_file


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7.", 7),
        ("So 2*617=<<2*617=1234>>1234\n#### 1,234\nQuestion 2", 1234),
        ("#### 12. Add\n#### Step 2\nIt is 9", 9),
        ("It costs -$1,250.50 in all", "-1250.5"),
        ("It is \N{MINUS SIGN}3", -3),
        ("10-5", 5),
        ("1,2,3", 3),
        ("1,2345", 2345),
        ("about .5", "1/2"),
        ("well...5", 5),
        ("1.5e3", 1500),
        ("3/4 of it", "3/4"),
        ("1/0", None),
        (r"\boxed{1} no, \boxed{-\dfrac{3}{4}} after 2 tries", "-3/4"),
        (r"\boxed{\frac12}", "1/2"),
        (r"\boxed{\$1{,}000 \text{ dollars}} for 3", 1000),
        (r"\boxed{x = 45^\circ}", 45),
        (r"\boxed{1, 2, 3}", None),
        (r"\boxed{2\sqrt{3}}", None),
        (r"\boxed{2x}", None),
        ("<answer> 18% </answer> of 20", 18),
        ("<answer>With 3 bags she has 18</answer>", 18),
        ("<answer>none</answer> 4", None),
        (r"<think>\boxed{5}</think> 6", 6),
        ("<think>5</think> no idea", None),
        pytest.param("9" * 5000, 10**5000 - 1, id="long"),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number if number is None else Fraction(number))


def test_number_compares_with_the_rows_answer(caplog):
    answers = [18, "18.0", "So 9*2\n#### 18", ["18"], 19, 1 / 3, 10**15, None, "x + 18", True, float("nan")]
    texts = ["18"] * 5 + ["1/3", str(10**15 + 1)] + ["18"] * 4
    values = scored(["number"], rows_of(*({"Answer": each, "solution": "18"} for each in answers)), texts).values
    np.testing.assert_array_equal(values[:, 0], [1, 1, 1, 1, 0, 1, 0, *[np.nan] * 4])
    assert "no number in 4 of 11 rows, and gives those None. The first is a.jsonl, line 8" in caplog.text


def test_a_spreadsheets_spellings_are_read_rightly_or_not_at_all():
    wide = "\uff11\uff0e\uff15"
    assert list(map(expected_number, [wide, "(3)", "3-", "0,5", "1 200", "3½"])) == [1.5, *[None] * 5]


def test_number_takes_a_named_or_a_nested_column():
    rows = rows_of({"reward_model": {"ground_truth": "1"}, "mine": 2})
    assert scored(["number", "number:mine"], rows, ["2"]).values.tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("spec", "message"),
    [("number", "needs 'answer', and the data's columns are 'city'"), ("number:city", "has 'Oslo'")],
)
def test_number_is_refused_where_it_could_judge_nothing(spec, message):
    with pytest.raises(UsageError, match=message):
        scored([spec], rows_of({"city": "Oslo"}))


def test_every_answer_of_gsm8k_is_read():
    answers = [json.loads(line)["answer"] for line in public_file("gsm8k_test.jsonl").read_text().splitlines()]
    numbers = [int(each.rpartition("####")[2].replace(",", "")) for each in answers]
    assert list(map(expected_number, answers)) == list(map(final_number, answers)) == numbers


def test_exact_match_ignores_only_the_whitespace_around_and_reasoning():
    answers = ["Oslo", "Oslo", "Oslo", ["Bergen", "Oslo"], "<think>Hm.</think> Oslo", 7, None, float("nan"), ""]
    texts = [" Oslo\n", "oslo", "Oslo.", "Oslo", "Oslo", "7", "None", "nan", ""]
    values = scored(["exact_match"], rows_of(*({"answer": each} for each in answers)), texts).values
    np.testing.assert_array_equal(values[:, 0], [1, 0, 0, 1, 1, 1, *[np.nan] * 3])


def test_tool_call_reads_a_named_column_and_refuses_a_malformed_one():
    rows = rows_of({"gold": '[{"name": "add", "arguments": {"a": 1}}]'}, {"gold": []}, {})
    np.testing.assert_array_equal(scored(["tool_call:gold"], rows).values[:, 0], [0, 1, np.nan])
    with pytest.raises(UsageError, match=r"a\.jsonl, line 4"):
        scored(["tool_call:gold"], rows_of(*(row.columns for row in rows), {"gold": "add(1)"}))


def test_regex_searches_across_lines_in_text_and_in_chats():
    rows = [*rows_of({}, {}), *rows_of({}, given=[{"role": "user", "content": "a:b"}])]
    assert scored(["regex:a:.*b$"], rows, ["so a:\nb", "a:b c", "a:b"]).values.tolist() == [[1], [0], [1]]
