"""Whatever in a row could change what is learnt is either used or refused by name."""

import json
import random
import re
import shlex

import pytest

from packtrain import UsageError
from packtrain.data.formats.documents import Call, Turn
from packtrain.data.preparation import prepare as prepare_source
from packtrain.data.sources import open_sources
from packtrain.data.tokenize.encoding import Encoder
from tests.support import tiny
from tests.support.data import documents_of, options_of, prepare, sides_of, source_of

ASKED = {"role": "user", "content": "Which bus?"}
ANSWER = {"role": "assistant", "content": "The 14."}
CALL = {"name": "route", "arguments": {"stop": "Mill"}}
SCHEMA = {"type": "object", "properties": {"stop": {"type": "string", "description": "A stop."}}, "required": ["stop"]}
ABOUT = {"name": "route", "description": "Finds a bus."}
FUNCTION = ABOUT | {"parameters": SCHEMA}
PLAIN = {"messages": [ASKED, ANSWER]}
QUESTION = {"question": "Which bus?", "answer": "The 14."}


def answering(**fields):
    return {"messages": [ASKED, ANSWER | fields]}


def chat_of(row, **options):
    return sides_of([row], **options)[0][0]


def flags_in(rows, match, read=documents_of):
    """The mappings that the refusal of these rows suggests."""
    with pytest.raises(UsageError, match=match) as refusal:
        read(rows)
    return [shlex.split(each)[0] for each in re.findall(r"--columns ('[^']*'|\S+)", str(refusal.value))]


def prompts_of(rows, **options):
    source = open_sources(options_of(rows, **options), prompts=True)[0][0]
    return [format.read(row).sides[0] for row, format in source.rows()]


@pytest.mark.parametrize(
    ("name", "trained", "masked"),
    [
        *((name, 1, 0) for name in ("weight", "loss_weight", "loss_scale", "step_loss_mask", "loss_mask")),
        *((name, True, False) for name in ("train", "training", "trainable", "loss", "label")),
        ("masked", False, True),
    ],
)
def test_a_masked_turn_is_context(name, trained, masked):
    turns = [ASKED | {name: masked}, ANSWER | {name: masked}, ASKED, ANSWER | {name: trained}]
    assert [turn.trained for turn in chat_of({"messages": turns}).turns] == [False, False, False, True]


@pytest.mark.parametrize("name", ["loss_mask", "weights", "train"])
def test_a_row_may_list_a_mask_for_each_turn(name):
    (document,) = documents_of([{"messages": [ASKED, ANSWER] * 2, name: [0, 0, 0, 1]}])
    assert [turn.trained for turn in document.sides[0].turns] == [False, False, False, True]
    assert document.desirable


@pytest.mark.parametrize("mark", [{"train": True}, {"loss_weight": 1.0}, {"masked": False}])
def test_a_request_to_train_a_users_turn_is_refused_and_the_remedy_keeps_the_answers_masks(mark):
    off = {name: not value for name, value in mark.items()}
    row = {"messages": [ASKED | mark, ANSWER | off, ASKED | mark, ANSWER | mark]}
    (flag,) = flags_in([row], "marks the turns of a user")
    assert [turn.trained for turn in chat_of(row, columns=flag).turns] == [False, False, False, True]


def test_a_weight_of_1_on_a_users_turn_is_a_request_only_beside_a_0():
    assert chat_of({"messages": [ASKED | {"weight": 1}, ANSWER | {"weight": 1}]}) == chat_of(PLAIN)
    flags_in([{"messages": [ASKED | {"weight": 0}, ANSWER, ASKED | {"weight": 1}, ANSWER]}], "marks the turns")


def test_hiding_a_rows_weight_leaves_its_turns_masks():
    assert not chat_of(answering(weight=0) | {"weight": 0.3}, columns="weight=").turns[1].trained


def test_masked_parts_and_offsets_give_the_same_characters():
    generator = random.Random(0)
    for _ in range(100):
        pieces = [("abcé"[: generator.randint(1, 4)], generator.random() < 0.5) for _ in range(generator.randint(1, 5))]
        wanted = [trained for words, trained in pieces for _ in words]
        parts = [{"type": "text", "text": words, "train": trained} for words, trained in pieces]
        offsets = [{"begin_offset": at, "end_offset": at, "train": True} for at, each in enumerate(wanted) if each]
        offsets = offsets or [{"begin_offset": 0, "end_offset": 0, "train": False}]
        content = "".join(words for words, _ in pieces)
        for fields in ({"content": parts}, {"content": content, "train_detail": offsets}):
            turn = chat_of(answering(**fields)).turns[1]
            hidden = {at for start, end in turn.masked for at in range(start, end)}
            assert turn.content == content
            assert [turn.trained and at not in hidden for at in range(len(content))] == wanted
            assert turn.trained == any(wanted)


def test_reasoning_can_be_masked_alone():
    parts = [{"type": "thinking", "thinking": "Hm.", "weight": 0}, {"type": "text", "text": "The 14."}]
    channels = [ANSWER | {"content": "Hm.", "channel": "analysis", "weight": 0}, ANSWER | {"channel": "final"}]
    expected = Turn("assistant", "The 14.", True, "Hm.", masked_reasoning=((0, 3),))
    assert chat_of(answering(content=parts)).turns[1:] == chat_of({"messages": [ASKED, *channels]}).turns[1:]
    assert chat_of(answering(content=parts)).turns[1] == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"train_detail": [{"begin_offset": 2, "end_offset": 99, "train": True}]}, "in a text of 7 characters"),
        ({"content": [{"text": "a"}, {"type": "tool_call", **CALL, "train": False}]}, "masks a call"),
        ({"tool_calls": [CALL | {"input": {"stop": "Dock"}}]}, "input differs from arguments"),
        ({"reasoning": "a", "thinking": "b"}, "thinking differs from reasoning"),
    ],
)
def test_a_turn_that_contradicts_itself_is_refused(fields, message):
    with pytest.raises(UsageError, match=message):
        chat_of(answering(**fields))


CALLING = answering(tool_calls=[CALL]) | {"tools": [FUNCTION]}
PAIR = {"chosen": [ASKED, ANSWER], "rejected": [ASKED, ANSWER | {"content": "None."}]}


@pytest.mark.parametrize(
    ("name", "row", "without"),
    [
        ("mood", answering(mood="calm"), PLAIN),
        ("keep", answering(keep=False, other=3), PLAIN),
        ("loss_scale", answering(loss_scale=2.0), PLAIN),
        ("mask", answering(mask=1), PLAIN),
        ("masked_tokens", answering(masked_tokens=[1]), PLAIN),
        ("label", answering(label="quality:4"), PLAIN),
        ("metadata", answering(metadata={"weight": 0}), PLAIN),
        ("images", answering(images=["a.png"]), PLAIN),
        ("text", answering(text="The 15."), PLAIN),
        ("styleHint", answering(content=[{"type": "text", "text": "The 14.", "styleHint": "x"}]), PLAIN),
        ("retries", CALLING | answering(tool_calls=[{"function": CALL | {"retries": 2}}]), CALLING),
        ("limits", CALLING | {"tools": [{"function": FUNCTION | {"limits": {"a": 1}}}]}, CALLING),
        ("mood", {side: [ASKED, turns[1] | {"mood": "calm"}] for side, turns in PAIR.items()}, PAIR),
        ("tool_choice", CALLING | {"tool_choice": "required"}, CALLING),
        ("response_format", PLAIN | {"response_format": {"type": "json_object"}}, PLAIN),
        ("documents", PLAIN | {"documents": [{"title": "a", "text": "A timetable."}]}, PLAIN),
        ("history", PLAIN | {"history": [["a", "b"]]}, PLAIN),
        ("mask", PLAIN | {"mask": "Assistant"}, PLAIN),
        ("mask", PLAIN | {"mask": [0, 1]}, PLAIN),
        ("loss_mask", PLAIN | {"loss_mask": [1]}, PLAIN),
        ("loss_weight", PLAIN | {"loss_weight": 0.5}, PLAIN),
        ("context", QUESTION | {"context": "A timetable."}, QUESTION),
    ],
)
def test_an_unknown_field_is_refused_with_a_flag_that_ignores_it_even_past_the_sampled_rows(name, row, without):
    rows = [without] * 1000 + [row]
    (flag,) = flags_in(rows, f"row 1001: \\S*{name} ")
    assert sides_of(rows, columns=flag)[-1] == sides_of([without])[0]


@pytest.mark.parametrize("flag", ["mood=", "messages[].mood="])
def test_ignored_fields_and_bookkeeping_are_listed(flag):
    row = answering(mood="calm", id=3, note=None, tags=[])
    assert prepare([row], columns=flag).summary["ignored_columns"] == ["messages[].id", "messages[].mood"]
    with pytest.raises(UsageError, match="has no column 'mod'"):
        source_of([row], columns="mod=")


def test_bookkeeping_changes_nothing():
    kept = {"turn_identifier": 5, "toxic": False, "redacted": True, "language": "English", "hashed_ip": "x"}
    kept |= {"created_at": 1, "messageId": "a", "usage": {"total_tokens": 3}, "finish_reason": "stop", "prefix": False}
    kept |= {"markdown": {"type": "answer"}, "text": "The 14.", "refusal": None, "function_call": None, "eot": True}
    assert chat_of(answering(**kept) | {"mask": "User", "tool_choice": "none"}) == chat_of(PLAIN)


def test_a_prompt_is_refused_only_for_what_could_change_it():
    lenient = {
        "messages": [ASKED | {"train": True}, ANSWER | {"mood": "calm", "weight": 0.5}],
        "tool_choice": "required",
    }
    assert prompts_of([lenient]) == prompts_of([PLAIN])
    row = {"messages": [ASKED | {"mood": "calm"}, ANSWER], "prompt": "Which bus?"}
    (flag,) = flags_in([row], "mood is not understood", prompts_of)
    assert prompts_of([row], columns=flag) == prompts_of([PLAIN])


@pytest.mark.parametrize(
    "call",
    [
        *({"name": "route", name: {"stop": "Mill"}} for name in ("input", "args", "parameters", "params")),
        {"type": "function", "index": 0, "function": {"name": "route", "input": '{"stop": "Mill"}'}},
        {"function": {"name": "route"}, "arguments": {"stop": "Mill"}},
        {"function": "route", "arguments": {"stop": "Mill"}},
        {"functionCall": {"name": "route", "args": {"stop": "Mill"}}},
        {"name": "route", "arguments": {"stop": "Mill", "of_another_tool": None}},
    ],
)
def test_a_calls_arguments_in_any_spelling(call):
    assert chat_of(CALLING | answering(tool_calls=[call])).turns[1].calls == (Call("route", {"stop": "Mill"}),)


@pytest.mark.parametrize(
    "tool",
    [
        *(ABOUT | {name: SCHEMA} for name in ("input_schema", "parametersJsonSchema", "parameters_json_schema")),
        {"inputSchema": SCHEMA, "title": "Route", "annotations": {"readOnlyHint": True}, **ABOUT},
        {"type": "function", "function": ABOUT | {"input_schema": SCHEMA}},
        {"toolSpec": ABOUT | {"inputSchema": {"json": json.dumps(SCHEMA)}}},
        {"function_declarations": [FUNCTION]},
        ABOUT | {"parameters": json.dumps(SCHEMA)},
        ABOUT | {"parameters": {"stop": {"description": "A stop.", "type": "str"}}},
        ABOUT | {"parameters": [{"name": "stop", "type": "string", "description": "A stop.", "required": True}]},
        ABOUT | {"parameters": SCHEMA | {"properties": SCHEMA["properties"] | {"of_another_tool": None}}},
    ],
)
def test_a_tool_in_any_spelling_ends_in_openais_form(tool):
    assert json.dumps(chat_of(PLAIN | {"tools": [tool]}).tools) == json.dumps(
        [{"type": "function", "function": FUNCTION}]
    )


def test_a_map_of_parameters_keeps_its_types_and_what_is_optional():
    given = {"type": {"type": "List[int]"}, "most": {"type": "int, optional"}, "fare": {"type": "float", "default": 2}}
    assert chat_of(PLAIN | {"tools": [ABOUT | {"parameters": given}]}).tools[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "type": {"type": "array", "items": {"type": "integer"}},
            "most": {"type": "integer"},
            "fare": {"type": "number", "default": 2},
        },
        "required": ["type"],
    }


@pytest.mark.parametrize(
    "function",
    [
        {"strict": True, "parameters": SCHEMA, **ABOUT, "return": {"type": "string"}},
        {"name": "now", "description": None, "parameters": {}, "required": None},
        {"name": "now"},
        ABOUT | {"parameters": {"properties": {"kind": {"default": {"type": "STRING"}, "const": None}}}},
    ],
)
def test_a_tool_in_openais_form_stays_as_it_is_written(function):
    tool = {"type": "function", "function": function}
    assert json.dumps(chat_of(PLAIN | {"tools": [tool, function]}).tools) == json.dumps([tool, tool])


@pytest.mark.parametrize(
    ("tool", "name"),
    [
        ({"type": "web_search"}, "web_search"),
        ({"type": "bash_20250124", "name": "bash"}, "bash_20250124"),
        ({"googleSearch": {}}, "googleSearch"),
        ({"functionDeclarations": [FUNCTION], "codeExecution": {}}, "codeExecution"),
    ],
)
def test_a_built_in_tool_is_refused_by_name(tool, name):
    with pytest.raises(UsageError, match=f"built-in tool '{name}'"):
        chat_of(PLAIN | {"tools": [tool]})


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_calls": [CALL], "tool_responses": [{"name": "route", "response": {"bus": 14}}]},
        {"tool_calls": [CALL], "tool_results": ['{"bus": 14}']},
        {"tool_calls": [CALL], "tool_outputs": [{"bus": 14}]},
        {"tool_calls": [CALL | {"result": {"bus": 14}}]},
    ],
)
def test_a_result_inside_a_turn_stands_between_the_call_and_the_answer(fields):
    turns = chat_of(answering(reasoning="Hm.", **fields)).turns[1:]
    assert [turn._replace(name=None) for turn in turns] == [
        Turn("assistant", "", True, "Hm.", (Call("route", {"stop": "Mill"}),)),
        Turn("tool", '{"bus": 14}'),
        Turn("assistant", "The 14.", True),
    ]
    assert chat_of(answering(content="", **fields)).turns[-1].role == "tool"


@pytest.mark.parametrize("name", ["system_message", "systemInstruction", "sys_prompt"])
def test_a_system_prompt_in_any_spelling(name):
    assert chat_of(PLAIN | {name: "Be brief."}).turns[0] == Turn("system", "Be brief.")
    example = json.dumps([{"role": "system", "content": "Like this."}, ASKED])
    assert chat_of(PLAIN | {name: example}).turns[0] == Turn("system", example)


def test_thinking_switches_in_columns_reach_the_template():
    row = PLAIN | {"enable_thinking": "false", "reasoning_effort": "low", "chat_template_kwargs": {"a": 1}}
    assert chat_of(row).variables == {"enable_thinking": False, "reasoning_effort": "low", "a": 1}


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content", "thinking"])
def test_a_reasoning_column_is_the_answers_unless_it_is_a_switch_or_hidden(name):
    assert chat_of(QUESTION | {name: "Hm."}).turns[1].reasoning == "Hm."
    assert chat_of(QUESTION | {name: "on"}) == chat_of(QUESTION | {name: "Hm."}, columns="reasoning=")
    assert chat_of(QUESTION | {name: "on"}) == chat_of(QUESTION)


@pytest.mark.parametrize(
    "row",
    [
        QUESTION | {"Complex CoT": "Hm."},
        PLAIN | {"reasoning": "Hm."},
        {"prompt": "Which bus?", "completion": "The 14.", "thinking": "Hm."},
    ],
)
def test_what_may_be_reasoning_is_refused_with_a_flag_for_either_meaning(row):
    use, ignore = flags_in([row], "may be the answer's reasoning")
    assert chat_of(row, columns=use).turns[1] == Turn("assistant", "The 14.", True, "Hm.")
    assert "Hm." not in repr(chat_of(row, columns=ignore))


@pytest.mark.parametrize("labels", [[1, 0], ["yes", "no"], [1, -1], [1] * 1000 + [0], [None] * 1000 + ["0"]])
def test_labels_that_may_be_classes_are_refused_until_a_flag_says_which(labels):
    rows = [{"prompt": "a", "completion": "b", "label": label} for label in labels]
    verdicts, classes = flags_in(rows, "may mark a bad answer", lambda rows: prepare(rows, skip_bad_rows=True))
    assert (verdicts, classes) == ("label=label", "label=")
    assert prepare(rows, columns=classes).summary["dropped"] == {}
    if labels[0]:
        assert prepare(rows, columns=verdicts).summary["dropped"] == {"labelled false": 1}


def test_clear_verdicts_need_no_flag():
    for marks in ({"label": False}, {"kto_tag": 0}):
        assert prepare([QUESTION, QUESTION | marks]).summary["dropped"] == {"labelled false": 1}
    rows, tokenizer = [QUESTION | {"label": label} for label in (1, 0)], tiny.tokenizer()
    encoder = Encoder(tokenizer, options_of(rows), 128, len(tokenizer))
    store = prepare_source(source_of(rows), encoder, options_of(rows), labels="require").store
    assert [bool(store.rejected(at)) for at in range(2)] == [False, True]


def test_a_text_with_a_weight_of_0_is_dropped():
    assert prepare([{"text": "a", "weight": each} for each in (0.3, 0)]).summary["dropped"] == {"labelled false": 1}


@pytest.mark.parametrize("blank", ["", " ", None, float("nan")])
@pytest.mark.parametrize(
    "row",
    [
        QUESTION,
        {"prompt": "a", "completion": "b"},
        {"messages": [ASKED], "response": "b"},
        {"query": "a", "tool_calls": [CALL]},
    ],
)
def test_a_blank_answer_is_dropped_and_counted(row, blank):
    blanked = row | {list(row)[-1]: blank}
    assert [each.dropped for each in documents_of([row, blanked])] == [None, "the answer is blank"]


def test_blank_cells_elsewhere():
    rows = [
        QUESTION | {"history": [["", ""]]},
        QUESTION | {"history": [["a", None]]},
        QUESTION | {"question": " "},
        QUESTION | {"answer": "", "label": False},
    ]
    summary = prepare(rows).summary
    assert summary["dropped"] == {
        "an answer in its history is blank": 1,
        "the question is blank": 1,
        "labelled false": 1,
    }
    assert summary["empty_answers"] == 0
    pairs = [{"prompt": "a", "chosen": "b", "rejected": each} for each in ("c", "", None)]
    assert prepare(pairs).summary["dropped"] == {"a side has no answer": 2}
    assert chat_of(answering(content="")).turns[1] == Turn("assistant", "", True)


@pytest.mark.parametrize(
    "row",
    [
        {"custom_id": "request-1", "method": "POST", "body": PLAIN},
        {"key": "k", "log": {"chat": json.dumps(PLAIN["messages"])}},
        {"request": {"messages": [ASKED]}, "reply": {"choices": [{"index": 0, "message": ANSWER}]}},
        {"source": "Which bus?", "target": "The 14."},
        {"row_id": "a-long-name-for-a-row", "Ask": "Which bus?", "Said": "The 14."},
    ],
)
def test_advice_finds_the_chat_wherever_it_lies(row):
    flag, *_ = flags_in([row], "its format is unknown")
    assert chat_of(row, columns=flag).turns == chat_of(PLAIN).turns


def test_advice_takes_calls_as_calls_and_reasoning_as_reasoning():
    row = {"query": "Which bus?", "answers": json.dumps([CALL]), "tools": [FUNCTION], "rationale": "Ask the tool."}
    flag, *_ = flags_in([row], "holds prompts without answers", lambda rows: source_of(rows).require("sft", "answers"))
    assert chat_of(row, columns=flag).turns[1] == Turn("assistant", "", True, "Ask the tool.", (Call(*CALL.values()),))


@pytest.mark.parametrize(
    "row",
    [
        {"title": "Buses", "kind": "chat", "log": [{"who": "me", "said": "Which bus goes to the mill?"}]},
        {"key": "k", "dialogue": [ASKED]},
        {"header_row": ["a", "b"], "cells": [["c", "d"]]},
    ],
)
def test_no_mapping_is_suggested_where_none_would_work(row):
    assert flags_in([row], "no mapping of them was found") == []
