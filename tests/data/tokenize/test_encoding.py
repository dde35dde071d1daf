"""Which tokens are scored."""

from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from packtrain import UsageError
from packtrain.config.data import EncodingOptions
from packtrain.data.sources import read_document
from packtrain.data.tokenize.encoding import Encoder
from tests.support import tiny
from tests.support.data import prepare, shown, trl_template
from tests.support.real import SMOL

QWEN2, QWEN3 = (trl_template(name).read_text() for name in ("qwen2_5", "qwen3"))


def chat(*contents, **last):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    turns[-1] |= last
    return {"messages": turns}


def chatml(*answers):
    return "\n".join(f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n{a}" for q, a in answers)


def template(turn, prompt, before=""):
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return before + loop + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


@given(st.lists(st.text("ab \n漢😀", max_size=6).map(lambda text: text and f"x{text}"), min_size=4, max_size=4))
def test_the_assistants_words_and_the_end_of_its_turn_are_scored(texts):
    """Also when an answer is empty or repeats the user, and though the end of a turn is the padding token."""
    expected = chatml((texts[0], f"«{texts[1]}<|im_end|>»"), (texts[2], f"«{texts[3]}<|im_end|>»"))
    assert shown(chat(*texts), tiny.tokenizer()) == [expected]


def test_a_real_template_with_a_default_system_turn():
    tokenizer, row = AutoTokenizer.from_pretrained(SMOL), chat("Say hi.", "Say hi.", "Again?", "Hi!")
    (text,) = shown(row, tokenizer)
    assert text.endswith(chatml(("Say hi.", "«Say hi.<|im_end|>»"), ("Again?", "«Hi!<|im_end|>»")))
    (example,) = prepare([row], tokenizer).store
    assert example.sequences[0].tokens.tolist() == tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1]


def test_a_token_that_holds_any_character_of_the_answer_is_scored_and_there_is_one_bos():
    spaced = template("{{ m.role }}: {{ m.content }}<|im_end|>", "assistant: ", before="{{ bos_token }}")
    assert shown(chat("the", "red boat"), tiny.tokenizer(spaced, adds_bos=True)) == [
        "<s>user: the<|im_end|>assistant:« red boat<|im_end|>»"
    ]


def test_a_template_that_drops_earlier_reasoning_trains_each_turn_in_its_own_context():
    forgetful = tiny.CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
    row, tokenizer = chat("a", "<think>b</think>c", "d", "<think>e</think>f"), tiny.tokenizer(forgetful)
    assert shown(row, tokenizer) == [
        chatml(("a", "«<think>b</think>c<|im_end|>»")),
        chatml(("a", "c<|im_end|>"), ("d", "«<think>e</think>f<|im_end|>»")),
    ]
    (example,) = prepare([row], tokenizer).store
    assert example.segments[1].start == len(tokenizer.encode(chatml(("a", ""))))


def test_a_turn_that_ends_with_the_next_roles_marker_trains_that_marker():
    markers = template("{{ '<|im_start|>' if m.role == 'user' else '<s>' }}{{ m.content }}", "<s>")
    assert shown(chat("a", "b", "c", "d"), tiny.tokenizer(markers)) == [
        "<|im_start|>a<s>«b<|im_start|>»c<s>«d<|im_start|>»"
    ]


def test_rows_labelled_false_and_turns_of_weight_zero_are_not_trained():
    row = chat("a", "b", "c", "d")
    row["messages"][1]["weight"] = 0
    assert shown(row, tiny.tokenizer()) == [chatml(("a", "b<|im_end|>"), ("c", "«d<|im_end|>»"))]
    rows = [row | {"label": True}, row | {"label": False}, chat("a", "b", weight=0), chat("a")]
    assert prepare(rows, tiny.tokenizer()).summary["dropped"] == {"labelled false": 1, "no assistant turn to train": 2}


@pytest.mark.parametrize(
    ("chat_template", "row", "message"),
    [
        (None, chat("a", "b"), "has no chat template. Give one with --chat-template"),
        (template("{{ m.content }}\n", ""), chat("a", "b"), "would never stop"),
        (tiny.CHATML.replace("assistant\n", "model\n"), chat("a", "b"), "row 1: .* differently from how it prompts"),
        (tiny.CHATML.replace("m.content", "m.content[:9]"), chat("a", "a long answer"), "leaves out 'a long answer'"),
        (tiny.CHATML, chat("a", "b", reasoning_content="why"), "leaves out 'why'"),
        (tiny.CHATML, chat("a", "it is 4", reasoning_content="4"), "leaves out '4' .--columns reasoning="),
        (
            tiny.CHATML.replace("messages", "messages if m.role != 'system'"),
            chat("a", "b") | {"system": "rules"},
            "'rules'",
        ),
        ("{{ raise_exception('no chats') }}", chat("a", "b"), "cannot write a plain question and answer: no chats"),
        (trl_template("gemma").read_text(), chat("a", "b") | {"system": "c"}, "refuses it: System role not supported"),
    ],
    ids=range(9),
)
def test_a_chat_that_the_template_would_get_wrong_is_refused(chat_template, row, message):
    with pytest.raises(UsageError, match=message):
        prepare([row], tiny.tokenizer(chat_template))


@pytest.mark.parametrize("text", ["the boat", "<s>the boat", "the boat<|endoftext|>"])
def test_text_is_scored_whole_with_one_bos_and_one_end(text):
    assert shown({"text": text}, tiny.tokenizer(adds_bos=True)) == ["<s>«the boat<|endoftext|>»"]


def test_each_part_of_a_split_text_has_the_bos_that_the_model_wants():
    parts = shown({"text": "the red boat sails past"}, tiny.tokenizer(adds_bos=True), max_length=4)
    assert parts == ["<s>«the red boat»", "<s>« sails past<|endoftext|>»"]


def test_empty_prompts_and_answers_are_counted(caplog):
    assert prepare([chat("a", " "), chat("a", "b")], tiny.tokenizer()).summary["empty_answers"] == 1
    assert "empty answers" in caplog.text
    assert prepare([chat("", "a"), chat("a", "b")]).summary["empty_prompts"] == 1


@given(st.integers(1, 40), st.integers(2, 12))
def test_a_long_text_is_split_and_every_token_is_scored_once(words, max_length):
    tokenizer, text = tiny.tokenizer(), " ".join((tiny.WORDS * 4)[:words])
    sequences = [example.sequences[0] for example in prepare([{"text": text}], tokenizer, max_length).store]
    assert max(len(tokens) for tokens, _ in sequences) <= max_length
    scored = [token for tokens, weights in sequences for token in tokens[weights > 0].tolist()]
    assert scored == [*tokenizer.encode(text)[1:], tokenizer.eos_token_id]


def test_long_chats_are_cut_or_dropped_and_counted(caplog):
    long = " ".join(tiny.WORDS * 3)
    summary = prepare([chat("a", "b"), chat("a", long), chat(long, "b")], tiny.tokenizer(), 24).summary
    assert (summary["rows_kept"], summary["rows_cut"]) == (2, 1)
    assert summary["dropped"] == {"the prompt fills --max-length": 1}
    assert "rows cut at 24 tokens" in caplog.text
    assert "rows dropped: the prompt fills --max-length (1)" in caplog.text
    with pytest.raises(UsageError, match="nothing to score: the prompt fills --max-length"):
        prepare([chat(long, "b")], tiny.tokenizer(), 24)


def test_turns_far_past_the_limit_are_not_rendered():
    guarded = "{{ raise_exception('too far') if messages | length > 80 }}" + tiny.CHATML
    assert prepare([chat(*["a b c"] * 200)], tiny.tokenizer(guarded), 30).summary["rows_cut"] == 1


def test_long_chats_can_be_dropped_instead():
    rows = [chat("a", "b"), chat("a", " ".join(tiny.WORDS * 3))]
    assert prepare(rows, max_length=24, long_chats="drop").summary["dropped"] == {"longer than --max-length": 1}


def test_only_the_last_answer_or_all_tokens():
    row = chat("a", "b", "c", "d")
    assert shown(row, train_on="last") == [chatml(("a", "b<|im_end|>"), ("c", "«d<|im_end|>»"))]
    whole = chatml(("a", "b<|im_end|>"), ("c", "d<|im_end|>")).removeprefix("<|im_start|>")
    assert shown(row, train_on="all") == [f"<|im_start|>«{whole}»"]
    assert shown(chat("a", "b", "c"), train_on="all") == [f"<|im_start|>«{whole[: whole.rindex('<|im_start|>')]}»"]
    with pytest.raises(UsageError, match="--train-on all would train a turn whose weight is 0"):
        shown(chat("a", "b", weight=0), train_on="all")


def test_all_tokens_of_a_tree_are_scored_once():
    summary = prepare([chat("a", "b", "c", "d")], tiny.tokenizer(QWEN3), train_on="all").summary
    assert summary["shared_tokens"] > 0
    assert summary["scored_tokens"] == summary["tokens"] - 1


def test_a_raw_prompt_is_tokenised_with_its_completion():
    row, tokenizer = {"prompt": "the bo", "completion": "at sails"}, tiny.tokenizer(adds_bos=True)
    assert shown(row, tokenizer) == ["<s>the« boat sails<|endoftext|>»"]
    assert shown({"prompt": "<s>the", "completion": " boat"}, tokenizer) == ["<s>the« boat<|endoftext|>»"]


def test_a_prompt_alone_ends_as_it_does_when_sampling_and_has_one_bos():
    assert shown({"prompt": "the"}, tiny.tokenizer(adds_bos=True)) == ["<s>the"]
    own = tiny.tokenizer("{{ bos_token }}" + tiny.CHATML, adds_bos=True)
    assert shown({"question": "the"}, own) == ["<s>" + chatml(("the", ""))]


def test_a_question_is_a_chat_or_for_a_base_model_a_line():
    row = {"question": "a", "answer": "b"}
    assert shown(row) == [chatml(("a", "«b<|im_end|>»"))]
    assert shown(row, tiny.tokenizer(None)) == ["a\n«b<|endoftext|>»"]


def test_an_opening_answer_is_context_and_counted():
    row = {"messages": [{"role": "assistant", "content": "a"}, *chat("b", "c")["messages"]]}
    assert shown(row) == ["<|im_start|>assistant\na<|im_end|>\n" + chatml(("b", "«c<|im_end|>»"))]
    assert prepare([row]).summary["opening_answers"] == 1


def test_two_turns_of_one_role_in_a_row():
    roles = "user", "user", "assistant", "assistant"
    (text,) = shown({"messages": [{"role": role, "content": role[0]} for role in roles]})
    assert text.endswith(chatml(("u", "«a<|im_end|>»\n<|im_start|>assistant\n«a<|im_end|>»")))


def test_an_ending_that_is_not_a_special_token_is_trained_as_text_and_is_the_stop():
    headers = tiny.tokenizer(template("### {{ m.role }}:\n{{ m.content }}\n", "### assistant:\n"))
    assert shown(chat("a", "b"), headers) == ["### user:\na\n### assistant:\n«b\n### user:»"]
    assert prepare([chat("a", "b")], headers).summary["stop_texts"] == ["### user:"]
    for text, stops in (("b\n### user:", ["### user:"]), ("b", [])):
        assert prepare([{"input_ids": headers.encode(f"a {text}")}], headers).summary["stop_texts"] == stops


def test_a_system_prompt_that_moves_is_where_inference_has_it():
    """As in Mistral Nemo's, it is written only into a last user turn."""
    moving = template(
        "{% if m.role == 'user' %}<s>{{ messages[0].content if loop.last }}{{ m.content }}<s>"
        "{% elif m.role == 'assistant' %}{{ m.content }}<|im_end|>{% endif %}",
        "",
    )
    assert shown(chat("A", "B", "C", "D") | {"system": "S"}, tiny.tokenizer(moving)) == [
        "<s>SA<s>«B<|im_end|>»",
        "<s>A<s>B<|im_end|><s>SC<s>«D<|im_end|>»",
    ]


@pytest.mark.parametrize("attack", ["messages.append(1)", "messages.__class__.__mro__", "messages[0].pop('role')"])
def test_a_template_stays_in_its_sandbox(attack):
    with pytest.raises(UsageError, match="is unsafe"):
        shown(chat("a", "b"), tiny.tokenizer("{{ messages.count(1) }}{{ " + attack + " }}" + tiny.CHATML))


def test_a_rows_template_variables_are_used():
    (text,) = shown(chat("a", "b") | {"chat_template_kwargs": {"enable_thinking": False}}, tiny.tokenizer(QWEN3))
    assert text.endswith("</think>\n\n«b<|im_end|>»")


def test_the_date_is_part_of_the_identity_only_if_the_template_writes_it():
    for source, distinct in ((tiny.CHATML, 1), ("{{ strftime_now('%Y') }}" + tiny.CHATML, 2)):
        encoders = [Encoder(tiny.tokenizer(source), EncodingOptions(), 99, 999) for _ in range(2)]
        encoders[0].today = date(1999, 1, 1)
        tokens = [
            each.encode_document(read_document(chat("a", "b"), "a")).examples[0].sequences[0].tokens
            for each in encoders
        ]
        assert len({each.identity for each in encoders}) == len({each.tobytes() for each in tokens}) == distinct


def with_calls(*arguments, results=(), turn=(), **row):
    calls = [{"id": f"c{at}", "function": {"name": "tide", "arguments": each}} for at, each in enumerate(arguments)]
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls, **dict(turn)}]
    turns += [{"role": "tool", "content": each} for each in results] + chat("a", "b")["messages"][1:] * bool(results)
    return {"messages": turns} | row


@pytest.mark.parametrize("arguments", [{"at": "é"}, '{"at": "\\u00e9"}', r'"{\"at\": \"é\"}"'])
@pytest.mark.parametrize(
    "written", ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"]
)
def test_tool_arguments_are_written_once_as_the_template_expects(arguments, written):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{{ " + written + " }}{% endfor %}<|im_end|>"
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|im_end|>", calls))
    assert shown(with_calls(arguments), tokenizer) == [chatml(("a", '«tide{"at": "é"}<|im_end|>»'))]


def test_two_calls_and_two_results():
    (text,) = shown(with_calls({"at": 1}, {"at": 2}, results=["R1", "R2"]), tiny.tokenizer(QWEN2), 999)
    calls, results, answer = text.replace("»", "«").split("«")[1:4]
    assert (calls.count("<tool_call>"), results.count("<tool_response>"), answer) == (2, 2, "b<|im_end|>")


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("smollm2", with_calls({}), "has tool calls, and the chat template does not write them"),
        ("smollm2", chat("a", "b") | {"tools": [{"name": "tide"}]}, "leaves out 'tide'"),
        ("gptoss", with_calls({"at": 1}, {"at": 2}), "leaves out a call of 'tide'"),
        ("gptoss", with_calls({}, {}, results="ab", turn={"weight": 0}), "leaves out a call"),
        ("gptoss", with_calls({}, {}, turn={"reasoning": "tide, and tide again"}), "leaves out a call"),
    ],
)
def test_tools_that_the_template_ignores_are_refused(name, row, message):
    with pytest.raises(UsageError, match=f"{message}.*--chat-template"):
        prepare([row], tiny.tokenizer(trl_template(name).read_text()), 9999)


def test_a_models_template_for_tools_is_used_for_rows_with_tools():
    tokenizer = tiny.tokenizer({"default": tiny.CHATML, "tool_use": QWEN2})
    assert "<tools>" in shown(chat("a", "b") | {"tools": [{"name": "tide"}]}, tokenizer, 999)[0]


def test_a_pair_is_one_tree_and_never_has_an_empty_or_an_equal_side():
    def pair(chosen, rejected, question="a"):
        return {"question": question, "chosen": chosen, "rejected": rejected}

    assert shown(pair("b", "c")) == [chatml(("a", "«b<|im_end|>»")), chatml(("a", "«c<|im_end|>»"))]
    long = " ".join(tiny.WORDS * 3)
    rows = [pair("b", "c"), pair("b", "b"), pair(f"{long} b", f"{long} c"), pair("b", "c", long), pair("b", long)]
    rows.append(pair("b", [{"role": "user", "content": long}, {"role": "assistant", "content": "c"}]))
    summary = prepare([*rows, pair("b", " "), pair([], "c")], max_length=24).summary
    assert (summary["rows_kept"], summary["rows_cut"]) == (2, 1)
    assert summary["shared_tokens"] == 2 * len(tiny.tokenizer().encode(chatml(("a", ""))))
    assert summary["dropped"] == {
        "the sides are equal": 1,
        "a side has no answer": 2,
        "--max-length leaves the sides equal": 1,
        "--max-length leaves a side empty": 2,
    }
