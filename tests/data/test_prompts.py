import json
from itertools import count, islice

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from packtrain import UsageError
from packtrain.data.prompts import prompt_of, read_prompts, stops_of, stored_prompts
from packtrain.data.sources import open_sources
from packtrain.data.tokenize.encoding import Encoder
from tests.data.test_arrays import generated
from tests.support import tiny
from tests.support.data import options_of, prepare


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


SYSTEM = [{"role": "system", "content": "Be brief."}]
ASKED = turns("Why?")


def encoder_of(tokenizer=None, max_length=128):
    tokenizer = tokenizer or tiny.tokenizer()
    return Encoder(tokenizer, options_of("none"), max_length, len(tokenizer))


def opened(data, tokenizer=None, max_length=128, **options):
    settings = options_of(data, **options)
    return open_sources(settings, prompts=True)[0][0], encoder_of(tokenizer, max_length), settings


def prompts_of(data, *arguments, **options):
    return list(read_prompts(*opened(data, *arguments, **options)))


@pytest.mark.parametrize(
    ("row", "given"),
    [
        ({"question": "Why?", "answer": 42}, ASKED),
        ({"question": "Why?", "answer": None, "weight": 0.7, "label": False}, ASKED),
        ({"problem": "Why?", "answer": ["a", "b"], "solution": "So."}, ASKED),
        ({"prompt": "It is", "question": "Why?", "answer": "1", "context": "c"}, "It is"),
        ({"prompt": "Why?", "system": "Be brief."}, SYSTEM + ASKED),
        ({"prompt": ASKED, "reward_model": {"ground_truth": "1"}, "messages": turns("a", "b")}, ASKED),
        ({"prompt": json.dumps(ASKED)}, ASKED),
        ({"prompt": "It is", "messages": turns("Why?", "So.")}, "It is"),
        ({"prompt": "Why?", "messages": SYSTEM + turns("Why?", "So.")}, SYSTEM + ASKED),
        ({"prompt": "It is", "completion": " so."}, "It is"),
        ({"prompt": "Why?", "completion": turns("", "So.")[1:]}, ASKED),
        ({"instruction": "Add.", "input": "3 4", "output": "7"}, turns("Add.\n\n3 4")),
        ({"question": "c", "history": [["a", "b"]], "answer": "d"}, turns("a", "b", "c")),
        ({"messages": turns("a", "b", "c", "d")}, turns("a", "b", "c")),
        ({"messages": turns("a", "b", "c")}, turns("a", "b", "c")),
        ({"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]}, ASKED),
        ({"prompt": "It is", "chosen": " so", "rejected": " not"}, "It is"),
        ({"chosen": "It is so", "rejected": "It is not"}, "It is"),
        ({"chosen": turns("a", "b", "c", "d"), "rejected": turns("a", "b", "c", "e")}, turns("a", "b", "c")),
        (
            {"prompt": "c", "chosen": turns("a", "b", "c", "d"), "rejected": turns("a", "b", "c", "e")},
            turns("a", "b", "c"),
        ),
        ({"input": {"messages": ASKED}, "preferred_output": "a", "non_preferred_output": "b"}, ASKED),
        ({"text": "It is", "answer": "so"}, "It is"),
    ],
)
def test_every_format_gives_its_prompt_and_its_columns(row, given):
    tokenizer = tiny.tokenizer("{{ bos_token }}" + tiny.CHATML, adds_bos=True)
    (prompt,) = prompts_of([row], tokenizer)
    is_text = isinstance(given, str)
    expected = tokenizer(given) if is_text else tokenizer.apply_chat_template(given, add_generation_prompt=True)
    assert (prompt.given, prompt.tokens.tolist(), prompt.dropped) == (given, expected["input_ids"], None)
    assert prompt.columns == {name: value for name, value in row.items() if name != "prompt"}
    assert prompt.tokens.dtype == np.int32


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_a_prompt_is_what_training_puts_before_the_answer(template):
    rows, tokenizer = [{"question": "the boat?", "answer": "red"}], tiny.tokenizer(template, adds_bos=True)
    ((tokens, weights),) = prepare(rows, tokenizer).store[0].sequences
    (prompt,) = prompts_of(rows, tokenizer)
    assert prompt.tokens.tolist() == tokens[: weights.argmax()].tolist()
    assert isinstance(prompt.given, str) == (template is None)


@pytest.mark.parametrize(
    ("others", "count"),
    [
        ({}, 4),
        ({"labels": [5, 6, 7, 8]}, 4),
        ({"labels": [-100, -100, 7, -100]}, 2),
        ({"completion_mask": [0, 1, 1, 1]}, 1),
        ({"completion_mask": [0, 0, 0, 0]}, 4),
        ({"completion_mask": [0, 1, 0, 1], "seq_lengths": [2, 2], "rejected_documents": [1]}, 1),
    ],
)
def test_token_ids_end_before_the_first_scored_one(others, count):
    (prompt,) = prompts_of([{"input_ids": [5, 6, 7, 8]} | others])
    assert (prompt.tokens.tolist(), prompt.given) == ([5, 6, 7, 8][:count], tiny.tokenizer().decode(prompt.tokens))


def test_packed_columns_come_back_as_lists():
    dropped, kept = prompts_of(generated())
    assert (dropped.dropped, kept.tokens.tolist()) == ("marked as dropped", [5, 6])
    assert (kept.columns["logprobs"], kept.columns["token_ids"]) == ([-0.5, -2.25], [7, 300])


def test_a_mapped_column_has_both_names_and_a_hidden_one_none():
    row = {"Task": "Why?", "prompt": "unused", "Truth": {"value": 3}, "image": "a.png"}
    (prompt,) = prompts_of([row], columns="question=task,solution=truth.value,image=")
    assert prompt.given == ASKED
    assert prompt.columns == {"Task": "Why?", "Truth": {"value": 3}, "question": "Why?", "solution": 3}


def test_typed_columns_keep_their_types(tmp_path):
    table = {"prompt": ["a"], "share": pa.array([0.1], pa.float32()), "numbers": [[1, 2]], "meta": [{"id": 1}]}
    parquet.write_table(pa.table(table), path := tmp_path / "rows.parquet")
    assert json.dumps(prompts_of(path)[0].columns) == '{"share": 0.1, "numbers": [1, 2], "meta": {"id": 1}}'


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"task": "a"}, {}, "no column is known as a prompt"),
        ({"question": "a", "choices": "b"}, {}, "'choices' may be part of the prompt"),
        ({"q": "a", "c": "b"}, {"columns": "question=q,context=c"}, "sets context, which rows"),
        ({"input_ids": [5, 6, 7], "seq_lengths": [1, 2]}, {}, "row 1 packs 2 documents"),
        ({"prompt": ASKED, "image": "a.png"}, {}, "row 1 has an image"),
        ({"prompt": [{"role": "usr", "content": "a"}]}, {}, r"row 1: prompt\[0\].role is 'usr'"),
        ({"prompt": " "}, {}, r"no prompt left: the prompt is empty \(1\)"),
        ({"prompt": "the " * 200}, {}, "no prompt left: the prompt fills --max-length.*Raise it from 128"),
    ],
)
def test_data_without_a_clear_prompt_is_refused(row, options, message):
    with pytest.raises(UsageError, match=message):
        stored_prompts(*opened([row], **options))


def test_every_row_is_accounted_for(tmp_path, caplog):
    path = tmp_path / "rows.jsonl"
    rows = [{"question": text, "answer": at} for at, text in enumerate(["a", "", "the " * 200, ["x"], "b"])]
    path.write_text("\n".join([*map(json.dumps, rows), "{oops"]))
    with pytest.raises(UsageError, match=r"line 6.*--skip-bad-rows"):
        prompts_of(path)
    prompts = prompts_of(path, skip_bad_rows=True)
    reasons = [None, "the prompt is empty", "the prompt fills --max-length", "malformed", None, "malformed"]
    assert [(each.dropped, len(each.tokens) > 0) for each in prompts] == [(each, not each) for each in reasons]
    assert [each.place for each in prompts] == [f"{path}, line {line}" for line in range(1, 7)]
    assert caplog.text.count("Skipped") == 2

    prepared, kept = stored_prompts(*opened(path, skip_bad_rows=True))
    assert [each.columns["answer"] for each in kept] == [0, 4]
    assert [each.sequences[0].tokens.tolist() for each in prepared.store] == [each.tokens.tolist() for each in kept]
    assert [prepared.store.row(at).dropped for at in range(6)] == reasons
    assert [prepared.summary[key] for key in ("ignored_columns", "stop_tokens", "scored_tokens")] == [[], [2], 0]


def test_rows_stream_and_an_iterator_is_read_once():
    endless = ({"prompt": "a", "id": number} for number in count())
    assert next(islice(read_prompts(*opened(endless)), 1500, None)).columns == {"id": 1500}
    _, kept = stored_prompts(*opened({"prompt": "a", "id": number} for number in range(1500)))
    assert [each.columns["id"] for each in kept] == list(range(1500))


def test_the_fingerprint_follows_prompts_and_columns_but_no_address():
    def fingerprint(**row):
        return stored_prompts(*opened([row]))[0].summary["fingerprint"]

    one, other = object(), object()
    first = fingerprint(prompt="a", truth={"is": [1]}, tool=one)
    assert first == fingerprint(tool=other, truth={"is": [1]}, prompt="a")
    assert first != fingerprint(prompt="a", truth={"is": [2]}, tool=one)
    assert first != fingerprint(prompt="b", truth={"is": [1]}, tool=one)


def test_one_prompt_in_any_form():
    encoder = encoder_of()
    ids = encoder.tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    forms = ["Why?", ASKED, {"question": "Why?", "answer": 1}, ids, tuple(ids), np.array(ids), torch.tensor([ids])]
    assert [prompt_of(form, "here", encoder).tokens.tolist() for form in forms] == [ids] * len(forms)
    plain = tiny.tokenizer(None, adds_bos=True)
    assert prompt_of("Why?", "here", encoder_of(plain)).tokens.tolist() == plain.encode("Why?")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *((empty, "is empty") for empty in ("", " ", [], np.zeros(0, int), turns(""))),
        ([5] * 128, "fills --max-length"),
        ([5, 9999], "outside the model's vocabulary"),
        ([5, -1], "no token"),
        ([[5, 6], [7, 8]], "must be a list of whole numbers"),
        ([{"role": "usr", "content": "a"}], "role is 'usr'"),
        ("\ud800", "half of a surrogate pair"),
        *((other, "Give a text") for other in (None, 5, ["a", "b"], [1.0], b"a")),
    ],
)
def test_one_bad_prompt_is_refused_with_its_place(value, message):
    with pytest.raises(UsageError, match=f"^prompt 3.*{message}"):
        prompt_of(value, "prompt 3", encoder_of())


@pytest.mark.parametrize(
    ("template", "tokens"),
    [
        (tiny.CHATML, {0, 2}),
        (None, {0}),
        (tiny.CHATML.replace("<|im_end|>", "[END]"), {0, "[END]"}),
        ("{{ messages[0].content }}", {0}),
    ],
)
def test_stops(template, tokens):
    assert stops_of(encoder_of(tiny.tokenizer(template))) == tokens
