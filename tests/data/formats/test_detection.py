import contextlib
import json
import re
import shlex

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain import UsageError
from packtrain.data.formats.documents import Call, Chat, Text, Turn
from tests.support import tiny
from tests.support.data import documents_of, prepare, sides_of, source_of

SYSTEM, QUESTION = Turn("system", "Be brief."), Turn("user", "Add.\n\n3 4")
RIGHT, WRONG = Turn("assistant", "7", trained=True), Turn("assistant", "8", trained=True)


def messages(*turns):
    return [{"role": turn.role, "content": turn.content} for turn in turns]


def sharegpt(*turns):
    roles = {"user": "human", "assistant": "gpt"}
    return [{"from": roles.get(turn.role, turn.role), "value": turn.content} for turn in turns]


def shouted(value):
    """With every key in capitals."""
    if isinstance(value, dict):
        return {key.upper(): shouted(each) for key, each in value.items()}
    return [shouted(each) for each in value] if isinstance(value, list) else value


def read(row, **options):
    (document,) = documents_of([row], **options)
    return source_of([row], **options).format.name, [side.turns for side in document.sides]


CHAT, PROMPT = messages(SYSTEM, QUESTION, RIGHT), messages(SYSTEM, QUESTION)
BRIEF = {"system": "Be brief."}


@pytest.mark.parametrize(
    ("format", "row"),
    [
        ("messages", {"messages": CHAT, "text": "rendered", "prompt": "Add.", "answer": "seven", "tools": None}),
        ("messages", {"messages": [{"role": m["role"].title(), "content ": m["content"]} for m in CHAT]}),
        ("messages", {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]}),
        ("messages", {"messages": json.dumps(CHAT), "tools": "[]"}),
        ("messages", {"messages": repr(CHAT)}),
        ("messages", {"messages": PROMPT, "response": "7"}),
        ("sharegpt", BRIEF | {"conversations": [QUESTION.content, "7"]}),
        ("sharegpt", {"conversation": [{"speaker": turn["role"], "text": turn["content"]} for turn in CHAT]}),
        ("sharegpt", BRIEF | {"conversations": sharegpt(QUESTION, RIGHT), "tools": ""}),
        ("alpaca", BRIEF | {"instruction": "Add.", "input": "3 4", "output": 7, "text": "rendered"}),
        ("alpaca", {"System Prompt": "Be brief.", "instruction": "Add.\n\n3 4", "input": None, "response": "7"}),
        ("prompt/completion", {"prompt": PROMPT, "completion": messages(RIGHT)}),
        ("prompt/completion", BRIEF | {"prompt": QUESTION.content, "completion": "7"}),
        ("question/answer", BRIEF | {"question": QUESTION.content, "answer": "7", "id": 3}),
        ("question/answer", BRIEF | {"input": QUESTION.content, "output": "7"}),
        ("messages with labels", {"messages": CHAT, "label": True}),
    ],
)
def test_every_format_gives_the_same_chat(format, row):
    assert read(row) == read(shouted(row)) == (format, [(SYSTEM, QUESTION, RIGHT)])


WHOLE = {"chosen": CHAT, "rejected": messages(SYSTEM, QUESTION, WRONG)}


@pytest.mark.parametrize(
    ("format", "row"),
    [
        ("pairs", {"prompt": PROMPT, "chosen": messages(RIGHT), "rejected": messages(WRONG)}),
        ("pairs", BRIEF | {"question": QUESTION.content, "chosen": "7", "rejected": "8"}),
        ("pairs", {"prompt": QUESTION.content} | WHOLE),
        ("pairs", {"prompt": QUESTION.content, "messages": CHAT} | WHOLE),
        ("pairs", {"prompt": "Be brief. Add."} | WHOLE),
        ("pairs", {"messages": CHAT, "chosen": "7", "rejected": "8"}),
        ("pairs", {"prompt": PROMPT, "chosen": CHAT[1:], "rejected": WHOLE["rejected"][1:]}),
        ("implicit pairs", WHOLE),
        ("implicit pairs", {side: str(np.array(turns)) for side, turns in WHOLE.items()}),
        (
            "sharegpt pairs",
            {"conversations": sharegpt(SYSTEM, QUESTION), "chosen": sharegpt(RIGHT)[0], "rejected": "8"},
        ),
        ("alpaca pairs", BRIEF | {"instruction": "Add.", "input": "3 4", "output": "9", "chosen": 7, "rejected": 8}),
        (
            "openai pairs",
            {
                "input": {"messages": PROMPT},
                "preferred_output": messages(RIGHT),
                "non_preferred_output": messages(WRONG),
            },
        ),
    ],
)
def test_every_form_of_pair_gives_the_same_sides(format, row):
    assert read(row) == read(shouted(row)) == (format, [(SYSTEM, QUESTION, RIGHT), (SYSTEM, QUESTION, WRONG)])


def test_the_answers_in_a_prompt_are_context():
    earlier = (Turn("user", "a"), Turn("assistant", "b"), QUESTION)
    assert read({"prompt": messages(*earlier), "completion": "7"})[1] == [(*earlier, RIGHT)]
    pair = {"chosen": messages(*earlier, RIGHT), "rejected": messages(*earlier, WRONG)}
    assert read(pair)[1] == [(*earlier, RIGHT), (*earlier, WRONG)]


@pytest.mark.parametrize(
    ("format", "row", "sides"),
    [
        ("text", {"Text": "a", "label": 0, "weight": 0.3}, [Text("a")]),
        ("prompt/completion", {"prompt": "It is", "completion": " red"}, [Text("It is red", 5)]),
        ("prompt/completion", {"prompt": '{"a": 1}', "completion": "[2]"}, [Text('{"a": 1}[2]', 8)]),
        ("pairs", {"prompt": "It is", "chosen": " a", "rejected": " b"}, [Text("It is a", 5), Text("It is b", 5)]),
        ("implicit pairs", {"chosen": "It is a", "rejected": "It is b"}, [Text("It is a", 5), Text("It is b", 5)]),
        ("prompts", {"prompt": "It is"}, [Text("It is", 5)]),
        ("prompts", {"question": "Why?"}, [Chat((Turn("user", "Why?"),))]),
        ("prompts", {"messages": PROMPT}, [Chat((SYSTEM, QUESTION))]),
    ],
)
def test_strings_in_trls_columns_stay_raw_and_prompts_may_stand_alone(format, row, sides):
    (document,) = documents_of([row])
    assert (source_of([row]).format.name, list(document.sides), document.desirable) == (format, sides, True)


def test_alpaca_history_comes_first():
    _, (turns,) = read({"instruction": "c", "output": "d", "history": [["a", "b"]]})
    assert [(turn.content, turn.trained) for turn in turns] == list(zip("abcd", [False, True] * 2, strict=True))


def test_a_number_keeps_its_spelling(tmp_path):
    (tmp_path / "a.json").write_text('{"prompt": "a", "completion": 1.50}')
    assert sides_of(tmp_path / "a.json") == [(Text("a1.50", 1),)]


@pytest.mark.parametrize(
    "turn",
    [
        {"reasoning_content": "why", "content": "7"},
        {"thinking": "why", "content": "7"},
        {"content": [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "7"}]},
    ],
)
def test_reasoning(turn):
    assert read({"messages": [*PROMPT, {"role": "assistant"} | turn]})[1][0][-1] == RIGHT._replace(reasoning="why")


ARGUMENTS, FUNCTION = {"a": "é"}, {"name": "f", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("call", "result", "tools"),
    [
        (calling(ARGUMENTS), {"role": "tool", "content": '{"b": 1}'}, [TOOL]),
        (calling(json.dumps(ARGUMENTS)) | {"content": None}, {"role": "tool", "content": {"b": 1}}, json.dumps([TOOL])),
        (calling(json.dumps(json.dumps(ARGUMENTS))), {"role": "ipython", "content": '{"b": 1}'}, [FUNCTION]),
        (
            {"role": "assistant", "function_call": {"name": "f", "arguments": ARGUMENTS}},
            {"role": "function", "content": '{"b": 1}'},
            [json.dumps(FUNCTION)],
        ),
        (
            {"from": "function_call", "value": json.dumps({"name": "f", "arguments": ARGUMENTS})},
            {"from": "observation", "value": '{"b": 1}'},
            json.dumps([FUNCTION]),
        ),
    ],
)
def test_every_spelling_of_a_tool_call_gives_the_same_chat(call, result, tools):
    turns = QUESTION, Turn("assistant", "", True, calls=(Call("f", ARGUMENTS),)), Turn("tool", '{"b": 1}'), RIGHT
    row = {"messages": [*messages(QUESTION), call, result, *messages(RIGHT)], "tools": tools}
    assert sides_of([row]) == [(Chat(turns, (TOOL,)),)]


def test_sharegpts_words_and_calls_in_a_row_are_one_turn():
    call = {"from": "function_call", "value": '{"name": "f"}'}
    _, (turns,) = read({"conversations": [*sharegpt(QUESTION, RIGHT), call, call]})
    assert turns == (QUESTION, RIGHT._replace(calls=(Call("f", {}),) * 2))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, r"row 2: messages is missing or null \(the fields are 'text'\)"),
        ({"messages": "hello"}, "row 2: messages must be a list"),
        ({"messages": ["hello"]}, r"row 2: messages\[0\] must be an object"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\].content is missing"),
        ({"messages": [{"role": "robot", "content": "a"}]}, r"messages\[0\].role is 'robot'"),
        ({"messages": [{"role": "user", "content": True}]}, "must be text"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        ({"messages": [calling({"a": "\ud800"})]}, "surrogate"),
        ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, r"content\[0\].type is 'video_url'"),
        ({"messages": CHAT, "videos": ["a.mp4"]}, "videos is set, and would be left out"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "weight must be true or false"),
        ({"messages": [{"role": "assistant", "content": "", "calls": "f()"}]}, "calls is not understood"),
        ({"messages": [calling("{oops")]}, r"tool_calls\[0\].function.arguments must be a JSON object"),
        ({"messages": [calling("[" * 5000)]}, "must be a JSON object"),
        ({"messages": CHAT, "tools": [{"description": "a"}]}, r"tools\[0\] has no name"),
        ({"messages": CHAT, "system": "Be long."}, "system differs"),
        ({"messages": CHAT, "MESSAGES": []}, "stands twice"),
    ],
)
def test_a_malformed_row_is_named_with_its_field(row, message):
    with pytest.raises(UsageError, match=message):
        documents_of([{"messages": CHAT}, row])


@pytest.mark.parametrize(
    ("first", "late"),
    [
        ({"messages": CHAT}, {"chosen": "a", "rejected": "b"}),
        ({"text": "a"}, {"output": "b"}),
        ({"prompt": "a"}, {"completion": "b"}),
    ],
)
def test_a_column_that_first_appears_late_is_not_passed_over(first, late):
    with pytest.raises(UsageError, match=f"row 1101: {next(iter(late))} is set, and would be left out"):
        documents_of([first] * 1100 + [first | late])


def test_a_gap_in_the_first_row_does_not_change_the_format():
    with pytest.raises(UsageError, match="row 1: instruction is missing or null"):
        documents_of([{"instruction": value, "output": "b", "text": "c"} for value in (None, "a")])


@pytest.mark.parametrize("mark", [{"label": "False"}, {"kto_tag": False}, {"label": 0}, {"label": -1}, {"weight": 0}])
def test_a_row_marked_as_bad_is_not_desirable(mark):
    rows = [{"prompt": "a", "completion": "b"} | each for each in (dict.fromkeys(mark, True), mark)]
    assert [document.desirable for document in documents_of(rows)] == [True, False]
    assert all(document.desirable for document in documents_of(rows, columns=f"{next(iter(mark))}="))


def test_a_label_counts_wherever_it_first_appears():
    assert not documents_of([{"messages": CHAT}] * 1100 + [{"messages": CHAT, "label": False}])[-1].desirable


@pytest.mark.parametrize("row", [{"text": "a"}, {"input_ids": [5, 6]}])
def test_on_a_document_only_a_true_or_false_or_mapped_label_is_a_verdict(row):
    assert not documents_of([row | {"label": False}])[0].desirable
    assert documents_of([row | {"label": 0}])[0].desirable
    assert not documents_of([row | {"ok": 0}], columns="label=ok")[0].desirable


def test_an_answer_that_is_json_stays_text():
    answer = json.dumps(messages(RIGHT))
    assert read({"instruction": "a", "output": answer})[1][0][-1].content == answer
    assert sides_of([{"prompt": "a", "completion": each} for each in (answer, "b")])[0] == (Text(f"a{answer}", 1),)


def test_reasoning_and_calls_in_columns_of_their_own():
    row = {"question": "a", "why": "b", "answers": '[{"name": "f", "arguments": {}}]'}
    _, (turns,) = read(row, columns="reasoning=why,tool_calls=answers")
    assert turns[-1] == Turn("assistant", "", True, "b", (Call("f", {}),))


def test_a_label_that_is_a_class_is_no_verdict():
    assert all(each.desirable for each in documents_of([{"messages": CHAT, "label": label} for label in (0, 1, 2)]))


def test_other_columns_are_kept_for_rewards_and_reported(caplog):
    caplog.set_level("INFO", "packtrain")
    rows = [{"prompt": "a", "completion": "b", "Truth": [1]}, {"prompt": "a", "completion": "b", "id": 2}]
    assert [document.columns for document in documents_of(rows)] == [{"Truth": [1]}, {"id": 2}]
    prepare(rows)
    assert "columns ignored: 'Truth', 'id'" in caplog.text


@pytest.mark.parametrize(
    ("row", "cause", "suggested"),
    [
        ({"id": "17", "My Title": "a", "notes": "b"}, "unknown. The columns are 'id', 'My Title', 'notes'", "ab"),
        ({"system": "s", "user": "a", "assistant": "b"}, "its format is unknown", "sab"),
        ({"dialogue": messages(Turn("user", "a"), Turn("assistant", "b"))}, "its format is unknown", "ab"),
        ({"text": "a", "output": "b"}, "'text' could be a document, or the prompt for 'output'", "ab"),
        ({"text": "b", "prompt": "a"}, "'prompt' could be a prompt, or 'text' a document", "ab"),
        ({"problem": "a", "solution": "bb", "answer": "c"}, "'answer' and 'solution' could both be", ["a", "bb"]),
        ({"Question": "c a", "Answer": "b", "Body": "c"}, "'body' may be part of the prompt", ["c a", "b"]),
        ({"id": "x17", "context": "c", "question": "a", "answers": {"text": ["b"]}}, "'context' may", ["c\n\na", "b"]),
        ({"question": "a", "choices": ["c", "d"], "answer": 1}, "'choices' may", ["a\n\nc\nd", "1"]),
        ({"prompt": "a", "chosen": "b"}, "it has 'chosen', and not the other side", "ab"),
        ({"post": "a", "chosen": "b", "rejected": "c"}, "sides do not begin with a prompt", "ab"),
    ],
)
def test_an_unclear_format_is_refused_with_mappings_that_work(row, cause, suggested):
    with pytest.raises(UsageError, match=cause) as refusal:
        source_of([row])
    mappings = [shlex.split(each) for each in re.findall(r"--columns ('[^']*'|\S+) for", str(refusal.value))]
    assert [turn.content for turn in read(row, columns=mappings[0])[1][0]] == list(suggested)
    assert all(len(prepare([row], columns=mapping).store) == 1 for mapping in mappings)


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"Q": "Add.\n\n3 4", "A": "7", "text": "other"}, "question=q, answer=A"),
        ({"Q": "Add.\n\n3 4", "A": "7"}, ["question=1", "answer=2"]),
        ({"answer": "Add.\n\n3 4", "question": "7"}, {"question": "answer", "answer": "question"}),
        ({"a.b+c, d": "Add.\n\n3 4", "answer": "7"}, "question=a.b+c, d"),
        ({"task": "Add.", "x": {"Y": "3 4"}, "all": {"text": ["6", "7"]}}, "question=task+x.y,answer=all.text[-1]"),
        ({"log": json.dumps({"turns": messages(QUESTION, RIGHT)})}, "messages=log.turns"),
        ({"question": "Add.\n\n3 4", "chosen": "7", "rejected": "8"}, "completion=chosen"),
        ({"chosen": messages(QUESTION, RIGHT), "rejected": []}, "messages=chosen"),
        ({"messages": messages(QUESTION, WRONG), "chosen": "8", "rejected": "7"}, "completion=rejected"),
        ({"messages": messages(QUESTION, RIGHT), "chosen": "8", "rejected": "9"}, "messages=messages"),
        ({"messages": [*messages(QUESTION), messages(RIGHT)[0] | {"reasoning": "why"}]}, "reasoning="),
    ],
)
def test_columns_by_name_position_and_path(row, columns):
    assert read(row, columns=columns)[1] == [(QUESTION, RIGHT)]


def test_each_source_takes_the_mappings_that_fit_it():
    first, second, third = prepare([[{"a": "x"}], [{"b": "x"}], tiny.chats(1)], columns="text=a,text=b")
    assert first.summary["fingerprint"] == second.summary["fingerprint"]
    assert third.summary["shape"] == "messages"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("a", "has no '='"),
        ("txet=a", "cannot set 'txet'; did you mean text"),
        ("text=b", "has no column 'b', which --columns names. The columns are 'a'"),
        ("text=2", "has no column '2'"),
        ("text=0", "positions count from 1"),
        ("question=a,answer=a,context=a", "sets context, which rows of the format question/answer do not use"),
    ],
)
def test_a_bad_mapping_is_refused(columns, message):
    with pytest.raises(UsageError, match=message):
        source_of([{"a": "x"}], columns=columns)


KEYS = st.sampled_from(
    [
        *("messages", "role", "content", "instruction", "input", "output", "history", "text", "weight", "label"),
        *("prompt", "completion", "chosen", "rejected", "tools", "tool_calls", "name", "input_ids", "attention_mask"),
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 3, 1.5, "", "[]", "user", "assistant", CHAT, PROMPT, CHAT[-1]]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
TOKENIZER = tiny.tokenizer()


@settings(max_examples=400)
@given(st.lists(st.dictionaries(KEYS, VALUES, min_size=1, max_size=4), min_size=1, max_size=2))
def test_any_rows_are_read_or_refused(rows):
    with contextlib.suppress(UsageError):
        assert prepare(rows, TOKENIZER).summary["rows_read"] == len(rows)
