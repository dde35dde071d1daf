"""One conversation in every provider's format."""

import csv
import json
import random
import re
from contextlib import suppress

import pyarrow as pa
import pytest
from pyarrow import parquet

from packtrain import UsageError
from packtrain.data.formats.documents import Call, Chat, Turn
from packtrain.data.rows import Row
from packtrain.data.sources import detect_format, open_sources
from tests.support.data import documents_of, options_of, sides_of, source_of

SYSTEM, ASK, WHY, SAY, END = "Be exact.", "Is the lift working?", "Look it up.", "One moment.", "It is stuck."
ARGUMENTS, RESULT = {"floor": 3}, {"moving": False}
SCHEMA = {"type": "object", "properties": {"floor": {"type": "integer"}}}
ABOUT = {"name": "lift", "description": "Checks a lift."}
CHAT = Chat(
    (
        Turn("system", SYSTEM),
        Turn("user", ASK),
        Turn("assistant", SAY, True, WHY, (Call("lift", ARGUMENTS),)),
        Turn("tool", json.dumps(RESULT)),
        Turn("assistant", END, True),
    ),
    ({"type": "function", "function": ABOUT | {"parameters": SCHEMA}},),
)


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def text(words, kind="text"):
    return [{"type": kind, "text": words}]


def valued(kind, value):
    return {"type": kind, "value": value}


def gemini(role, *parts):
    return {"role": role, "parts": list(parts)}


def snake_case(value):
    if isinstance(value, dict):
        return {re.sub("[A-Z]", lambda big: f"_{big[0].lower()}", key): snake_case(each) for key, each in value.items()}
    return [snake_case(each) for each in value] if isinstance(value, list) else value


CALL_TEXT = json.dumps({"name": "lift", "arguments": ARGUMENTS})
OPENAI_CALL = {"id": "c1", "type": "function", "function": {"name": "lift", "arguments": json.dumps(ARGUMENTS)}}
ITEMS = [
    {"type": "reasoning", "id": "rs_1", "summary": text(WHY, "summary_text"), "encrypted_content": "x"},
    said("assistant", [text(SAY, "output_text")[0] | {"annotations": []}], type="message", status="completed"),
    {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "lift", "arguments": json.dumps(ARGUMENTS)},
    {"type": "function_call_output", "call_id": "c1", "output": json.dumps(RESULT)},
    said("assistant", text(END, "output_text"), type="message"),
]
RESPONSES = {"instructions": SYSTEM, "tools": [{"type": "function", **ABOUT, "parameters": SCHEMA}]}
GEMINI = {
    "systemInstruction": {"parts": [{"text": SYSTEM}]},
    "contents": [
        gemini("user", {"text": ASK}),
        gemini(
            "model",
            {"text": WHY, "thought": True},
            {"text": SAY},
            {"functionCall": {"name": "lift", "args": ARGUMENTS}, "thoughtSignature": "x"},
        ),
        gemini("user", {"functionResponse": {"name": "lift", "response": RESULT}}),
        gemini("model", {"text": END}),
    ],
    "tools": [
        {
            "functionDeclarations": [
                ABOUT | {"parameters": {"type": "OBJECT", "properties": {"floor": {"type": "INTEGER"}}}}
            ]
        }
    ],
    "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
}
FORMATS = {
    "openai": {
        "messages": [
            said("system", SYSTEM),
            said("user", ASK),
            said("assistant", SAY, reasoning_content=WHY, tool_calls=[OPENAI_CALL]),
            said("tool", json.dumps(RESULT), tool_call_id="c1"),
            said("assistant", END),
        ],
        "tools": list(CHAT.tools),
    },
    "anthropic": {
        "system": [text(SYSTEM)[0] | {"cache_control": {"type": "ephemeral"}}],
        "messages": [
            said("user", text(ASK)),
            said(
                "assistant",
                [
                    {"type": "thinking", "thinking": WHY, "signature": "x"},
                    {"type": "redacted_thinking", "data": "x"},
                    *text(SAY),
                    {"type": "tool_use", "id": "c1", "name": "lift", "input": ARGUMENTS},
                ],
            ),
            said(
                "user",
                [{"type": "tool_result", "tool_use_id": "c1", "content": text(json.dumps(RESULT)), "is_error": False}],
            ),
            said("assistant", text(END), stop_reason="end_turn"),
        ],
        "tools": [ABOUT | {"input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
    },
    "responses": RESPONSES | {"input": [said("user", text(ASK, "input_text"))], "output": ITEMS},
    "responses with a string": RESPONSES | {"input": ASK, "output": ITEMS, "text": {"format": {"type": "text"}}},
    "responses in one list": RESPONSES | {"input": [said("user", text(ASK, "input_text")), *ITEMS]},
    "gemini": GEMINI,
    "gemini in snake_case": snake_case(GEMINI),
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": SYSTEM}, {"cachePoint": {"type": "default"}}],
        "messages": [
            said("user", [{"text": ASK}]),
            said(
                "assistant",
                [
                    {"reasoningContent": {"reasoningText": {"text": WHY, "signature": "x"}}},
                    {"text": SAY},
                    {"toolUse": {"toolUseId": "c1", "name": "lift", "input": ARGUMENTS}},
                ],
            ),
            said("user", [{"toolResult": {"toolUseId": "c1", "content": [{"json": RESULT}], "status": "success"}}]),
            said("assistant", [{"text": END}]),
        ],
        "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}], "toolChoice": {"auto": {}}},
    },
    "llama-factory": {
        "messages": [
            said("system", [valued("text", SYSTEM)], loss_weight=0.0),
            said("user", [valued("text", ASK)], loss_weight=0.0),
            said("assistant", [valued("reasoning", WHY), valued("text", SAY), valued("tool_call", CALL_TEXT)]),
            said("tool", [valued("text", json.dumps(RESULT))], loss_weight=0.0),
            said("assistant", [valued("text", END)], loss_weight=1.0),
        ],
        "tools": json.dumps(CHAT.tools),
    },
    "ms-swift": {
        "messages": [
            said("system", SYSTEM),
            said("user", ASK),
            said("assistant", SAY, reasoning_content=WHY),
            said("tool_call", CALL_TEXT),
            said("tool_response", json.dumps(RESULT)),
            said("assistant", END, loss=True),
        ],
        "tools": json.dumps(CHAT.tools),
    },
    "harmony": {
        "messages": [
            said("developer", SYSTEM),
            said("user", ASK),
            said("assistant", WHY, channel="analysis"),
            said("assistant", SAY, channel="commentary"),
            said("assistant", json.dumps(ARGUMENTS), channel="commentary", recipient="functions.lift"),
            said("tool", json.dumps(RESULT), name="functions.lift", channel="commentary", recipient="assistant"),
            said("assistant", END, channel="final"),
        ],
        "tools": list(CHAT.tools),
    },
}
FORMATS["a request in one column"] = {"messages": FORMATS["openai"]}


def without_ids(chat):
    """Formats differ in how a result names its call."""
    turns = (
        turn._replace(calls=tuple(call._replace(id=None) for call in turn.calls), call_id=None, name=None)
        for turn in chat.turns
    )
    return chat._replace(turns=tuple(turns))


def as_they_are(rows, _):
    return rows


def as_csv(rows, folder):
    with (folder / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row in rows:
            writer.writerow({key: each if isinstance(each, str) else json.dumps(each) for key, each in row.items()})
    return folder / "rows.csv"


def parquet_table(rows):
    """Parquet cannot hold an object with no fields."""
    return pa.Table.from_pylist(json.loads(json.dumps(rows).replace(', "toolChoice": {"auto": {}}', "")))


def as_parquet(rows, folder):
    parquet.write_table(parquet_table(rows), folder / "rows.parquet")
    return folder / "rows.parquet"


def with_null_padding(rows, _):
    return parquet_table(rows).to_pylist()


CONTAINERS = [as_they_are, as_csv, as_parquet, with_null_padding]


def prompts_of(data):
    source = open_sources(options_of(data), prompts=True)[0][0]
    return [format.read(row).sides[0] for row, format in source.rows()]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_chat_and_prompt(name, container, tmp_path):
    data = container([FORMATS[name]], tmp_path)
    ((chat,),) = sides_of(data)
    assert without_ids(chat) == CHAT
    asked = CHAT.turns[:2] if "output" in FORMATS[name] else CHAT.turns[:-1]
    (prompt,) = prompts_of(data)
    assert without_ids(prompt) == CHAT._replace(turns=tuple(turn._replace(trained=False) for turn in asked))


@pytest.mark.parametrize("name", ["anthropic", "gemini", "bedrock"])
def test_another_rows_parameters_do_not_pad_a_call_its_result_or_its_tool(name):
    other = json.loads(json.dumps(FORMATS[name]).replace("floor", "shaft").replace("moving", "open"))
    assert without_ids(sides_of(with_null_padding([FORMATS[name], other], None))[0][0]) == CHAT


@pytest.mark.parametrize("name", ["openai", "anthropic", "responses", "bedrock"])
def test_a_result_keeps_the_id_of_its_call(name):
    _, _, call, result, _ = sides_of([FORMATS[name]])[0][0].turns
    assert call.calls[0].id == result.call_id == "c1"


EARLIER = [said("user", "Hi"), said("assistant", "Hello"), said("user", ASK)]
GOOD, BAD = [*EARLIER, said("assistant", END)], [*EARLIER, said("assistant", "No idea.")]


def typed(turns):
    return [turn | {"content": [valued("text", turn["content"])]} for turn in turns]


PAIRS = {
    "swift's response": {"messages": GOOD, "rejected_response": "No idea."},
    "swift's response as turns": {"messages": GOOD, "rejected_response": BAD[-1:]},
    "swift's messages": {"messages": GOOD, "rejected_messages": BAD},
    "swift's query": {"history": [["Hi", "Hello"]], "query": ASK, "response": END, "rejected_response": "No idea."},
    "llama-factory": {"chosen_messages": typed(GOOD), "rejected_messages": typed(BAD)},
    "vertex": {
        "contents": [gemini(turn["role"].replace("assistant", "model"), {"text": turn["content"]}) for turn in EARLIER],
        "completions": [
            {"score": 0, "completion": gemini("model", {"text": "No idea."})},
            {"score": 1, "completion": gemini("model", {"text": END})},
        ],
    },
    "nova": {
        "messages": [
            *(turn | {"content": [{"text": turn["content"]}]} for turn in EARLIER),
            {
                "role": "assistant",
                "candidates": [
                    {"content": [{"text": "No idea."}], "preferenceLabel": "non-preferred"},
                    {"content": [{"text": END}], "preferenceLabel": "preferred"},
                ],
            },
        ]
    },
    "wrapped in text": {"chosen": json.dumps({"messages": GOOD}), "rejected": json.dumps({"messages": BAD})},
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", PAIRS)
def test_every_format_gives_the_same_pair(name, container, tmp_path):
    data = container([PAIRS[name]], tmp_path)
    asked = tuple(Turn(turn["role"], turn["content"]) for turn in EARLIER)
    chosen, rejected = (Chat((*asked, Turn("assistant", words, True))) for words in (END, "No idea."))
    assert sides_of(data) == [(chosen, rejected)]
    assert [turn.content for turn in prompts_of(data)[0].turns] == ["Hi", "Hello", ASK]

    with pytest.raises(UsageError) as refusal:
        source_of(data).require("sft", "answers")
    ((preferred,),) = sides_of(data, columns=re.search(r"--columns (\S+),", str(refusal.value))[1])
    assert [turn.content for turn in preferred.turns] == ["Hi", "Hello", ASK, END]
    assert preferred.turns[-1].trained


def test_a_rejected_response_replaces_the_whole_reply():
    ((chosen, rejected),) = sides_of([FORMATS["ms-swift"] | {"rejected_response": "No idea."}])
    assert without_ids(chosen) == CHAT
    assert rejected.turns == (*CHAT.turns[:2], Turn("assistant", "No idea.", True))


def test_a_rejected_response_that_is_always_null_or_hidden_makes_no_pair():
    assert source_of([{"messages": GOOD, "rejected_response": None}]).format.kind == "answers"
    assert source_of([PAIRS["swift's response"]], columns="rejected_response=").format.kind == "answers"


@pytest.mark.parametrize(
    ("result", "content"),
    [
        ({"type": "tool_result", "content": "No such lift.", "is_error": True}, "Error: No such lift."),
        ({"type": "tool_result", "content": "KeyError: 3", "is_error": True}, "KeyError: 3"),
        ({"type": "tool_result"}, ""),
        ({"toolResult": {"content": [{"text": "No such lift."}], "status": "error"}}, "Error: No such lift."),
    ],
)
def test_a_failed_result_says_so_and_words_beside_it_are_the_users(result, content):
    ((chat,),) = sides_of([{"messages": [said("user", [result, *text("Go on.")]), said("assistant", END)]}])
    assert chat.turns[:2] == (Turn("tool", content), Turn("user", "Go on."))


def asking(*parts):
    return {"messages": [said("user", list(parts)), said("assistant", END)]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (asking({"type": "document", "source": {"data": "x"}}), r"content\[0\].type is 'document'"),
        (asking({"type": "tool_result", "content": [{"type": "image", "source": {}}]}), "type is 'image'"),
        (asking({"video": {"format": "mp4"}}), "video is set, and only text and the images"),
        (asking({"toolResult": {"content": [{"document": {"name": "a"}}]}}), "document is set"),
        (asking(valued("audio_url", "a.wav")), "type is 'audio_url'"),
        (asking({"type": "tool_use", "name": "lift"}), "only an assistant's turn"),
        ({"contents": [gemini("user", {"inlineData": {"mimeType": "audio/wav"}})]}, r"parts\[0\].* 'audio/wav'"),
        ({"input": [said("user", [{"type": "input_file"}])], "output": ITEMS}, "type is 'input_file'"),
        ({"input": ASK, "output": [{"type": "web_search_call", "id": "a"}]}, "type is 'web_search_call'"),
        ({"input": ASK, "output": ITEMS[:1]}, "is reasoning, and no answer or call follows it"),
        ({"input": ASK, "output": ITEMS, "previous_response_id": "a"}, "previous_response_id is set"),
        ({"messages": [*EARLIER, said("assistant", "1", channel="aside")]}, "channel is 'aside'"),
        ({"messages": [*EARLIER, said("assistant", "1", recipient="python")]}, "built-in tool 'python'"),
        (PAIRS["vertex"] | {"completions": PAIRS["vertex"]["completions"][:1] * 2}, "completions must be two"),
        ({"messages": EARLIER, "rejected_response": "a"}, "does not end with the preferred answer"),
    ],
)
def test_what_a_chat_cannot_hold_is_refused_by_name(row, message):
    with pytest.raises(UsageError, match=message):
        documents_of([row])


def oasst(role, words, *replies, **others):
    return {"message_id": words, "role": role, "text": words, "lang": "en", "replies": list(replies), **others}


TREE = oasst(
    "prompter",
    "Hi",
    oasst("assistant", "Go away.", rank=1),
    oasst("assistant", "Spam", rank=0, deleted=True),
    oasst("assistant", "Hello", oasst("prompter", "Bye"), oasst("prompter", ASK, oasst("assistant", END)), rank=0),
)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("row", [TREE, {"message_tree_id": "a", "prompt": TREE}])
def test_an_oasst_tree_gives_its_best_thread(row, container, tmp_path):
    assert sides_of(container([row], tmp_path)) == sides_of([{"messages": GOOD}])


@pytest.mark.parametrize("prompts", [False, True])
@pytest.mark.parametrize("column", ["text", "content"])
def test_a_table_of_single_turns_is_refused_with_no_mapping(column, prompts):
    rows = [{"role": "prompter", column: ASK}, {"role": "assistant", column: END}]
    with pytest.raises(UsageError, match="each row is a single turn") as refusal:
        open_sources(options_of(rows), prompts=prompts)
    assert "--columns" not in str(refusal.value)


@pytest.mark.parametrize(
    "row",
    [
        {"text": json.dumps(GOOD)},
        {"text": json.dumps({"messages": GOOD})},
        {"input": json.dumps(EARLIER), "output": END},
        {"question": json.dumps(EARLIER), "answer": json.dumps(GOOD[-1:])},
        {"prompt": json.dumps({"messages": EARLIER}), "completion": END},
        {"messages": json.dumps(EARLIER), "response": json.dumps(GOOD[-1])},
    ],
)
def test_a_chat_as_json_text_is_a_chat_in_any_column(row):
    ((chat,),) = sides_of([row])
    assert [(turn.role, turn.content) for turn in chat.turns] == [tuple(turn.values()) for turn in GOOD]
    assert [turn.content for turn in prompts_of([row])[0].turns] == ["Hi", "Hello", ASK]


def test_a_finished_chat_that_is_asked_about_stays_text():
    ((chat,),) = sides_of([{"input": json.dumps(GOOD), "output": "Polite."}])
    assert [turn.content for turn in chat.turns] == [json.dumps(GOOD), "Polite."]


def test_one_cut_cell_does_not_turn_chats_into_text():
    row = PAIRS["wrapped in text"]
    with pytest.raises(UsageError, match="row 3: chosen must be a list"):
        documents_of([row, row, row | {"chosen": row["chosen"][:-9]}])


def containers_in(value):
    if isinstance(value, dict | list) and value:
        yield value
        for each in value.values() if isinstance(value, dict) else value:
            yield from containers_in(each)


def test_a_damaged_row_of_any_format_is_read_or_refused():
    generator = random.Random(0)
    rows = [*FORMATS.values(), *PAIRS.values(), TREE]
    odd = [None, True, 3, 0.5, "", "[]", "[3]", "user", "reasoning", [], {}, [[]], [None], {"type": []}, {"text": {}}]
    for _ in range(600):
        row = json.loads(json.dumps(generator.choice(rows)))
        holder = generator.choice(list(containers_in(row)))
        holder[generator.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))] = generator.choice(
            odd
        )
        for prompts in (False, True):
            with suppress(UsageError):
                detect_format([Row(row, "a, row 1")], (), "a", prompts=prompts).read(Row(row, "a, row 1"))
