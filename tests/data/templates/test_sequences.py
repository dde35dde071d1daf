"""Long chats, and the masked parts of a turn."""

from functools import partial

import pytest

from packtrain import UsageError
from packtrain.data.formats.documents import Chat, Document, Turn
from packtrain.data.templates.sequences import MOST_SEQUENCES
from tests.support import tiny
from tests.support.data import prepare, stretches
from tests.support.templates import TOOLS, answers_of, encoder_for, encoder_of, renderings, tokenizer_for, turn

NUMBERED = tiny.CHATML.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'user' }}")
MOVING = tiny.CHATML.replace(
    "{{ m.content }}", "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}"
)


def exchanges(count, words="a", reasoning=None):
    pairs = ((turn("user", f"{words}{at}?"), turn("assistant", f"{words}{at}.", reasoning)) for at in range(count))
    return [each for pair in pairs for each in pair]


def steps(count):
    call, result = partial(turn, "assistant", "", "WHY"), partial(turn, "tool")
    rounds = [each for at in range(count) for each in (call(calls=[{"days": at}]), result(f"r{at}"))]
    return [turn("user", "Go."), *rounds, turn("assistant", "Done.", "WHY")]


@pytest.mark.parametrize(
    ("tokenizer", "messages"),
    [
        (tiny.tokenizer, exchanges(20, "漢<|wave|>")),
        (partial(tiny.tokenizer, NUMBERED), exchanges(20)),
        (partial(tokenizer_for, "qwen3"), exchanges(20, reasoning="WHY")),
        (partial(tokenizer_for, "qwen3_6"), steps(9) + steps(9)),
        (partial(tokenizer_for, "gptoss"), steps(18)),
        (partial(tokenizer_for, "gemma4_v10"), exchanges(9) + exchanges(3, reasoning="WHY") + exchanges(9)),
        (partial(tiny.tokenizer, MOVING), [turn("system", "Rules."), *exchanges(20)]),
    ],
    ids=[
        "chatml",
        "numbered turns",
        "history rewritten",
        "two long exchanges",
        "one long exchange",
        "switches",
        "moving system",
    ],
)
def test_every_answer_of_a_long_chat_follows_its_inference_prompt(tokenizer, messages):
    tokenizer, tools = tokenizer(), TOOLS if any("tool_calls" in each for each in messages) else None
    found = answers_of(encoder_of(tokenizer), {"messages": messages, "tools": tools})
    answers = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    for index, (context, scored) in zip(answers, found, strict=True):
        mode = {"enable_thinking": True} if "reasoning" in messages[index] else {}
        prompt = next(renderings(tokenizer, messages[:index], tools, add_generation_prompt=True, **mode))
        assert context == tokenizer.encode(prompt)
        whole = next(renderings(tokenizer, messages[: index + 1], tools, **mode))
        assert whole.rstrip().endswith(tokenizer.decode(scored))


def rendered_turns(source, messages, max_length):
    """How many turns the template is given in all, and the outcome."""
    counts = []
    encoder = encoder_of(tiny.tokenizer("{{ count(messages | length) or '' }}" + source), max_length)
    profile = encoder.chats.profile(has_tools=False)
    profile.template._variables["count"] = counts.append
    turns = tuple(Turn(each["role"], each["content"], each["role"] == "assistant") for each in messages)
    try:
        outcome = encoder.encode_document(Document((Chat(turns),), "row 1", {}))
    except UsageError as refusal:
        outcome = str(refusal)
    return sum(counts), outcome


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
def test_the_rendering_of_a_long_chat_grows_with_its_length(name):
    source = tokenizer_for(name).chat_template
    short, long = (rendered_turns(source, exchanges(count), 10**6)[0] for count in (25, 150))
    assert long < 8 * short


@pytest.mark.parametrize("words", ["the boat ", "小船驶过"])
def test_turns_past_the_limit_are_not_rendered_in_any_script(words):
    source = tokenizer_for("qwen3").chat_template
    (short, few), (long, many) = (rendered_turns(source, exchanges(count, words), 500) for count in (100, 2000))
    assert long == short
    assert many.cut
    assert many.examples[0].num_scored == few.examples[0].num_scored


def test_a_chat_that_needs_too_many_sequences_is_refused_early_with_remedies_that_work():
    source, messages = tokenizer_for("qwen3").chat_template, exchanges(MOST_SEQUENCES + 1)
    work, refusal = rendered_turns(source, messages, 10**6)
    assert f"more than the limit of {MOST_SEQUENCES} sequences" in refusal
    assert work < 20 * len(messages)
    assert prepare([{"messages": messages}], tiny.tokenizer(source), 10**6, train_on="last").summary["rows_kept"] == 1


def masked(name, answer, **options):
    encoder = encoder_of(tokenizer_for(name), **options) if options else encoder_for(name)
    chat = Chat((Turn("user", "red"), answer._replace(trained=True)))
    (example,) = encoder.encode_document(Document((chat,), "row 1", {})).examples
    return [text for scored, text in stretches(example.sequences[0], encoder.tokenizer) if scored]


@pytest.mark.parametrize(
    ("name", "answer", "scored"),
    [
        ("smollm2", Turn("assistant", "the red boat", masked=((3, 7),)), ["the", " boat<|im_end|>"]),
        ("smollm2", Turn("assistant", "the red boat", masked=((4, 7),)), ["the", " boat<|im_end|>"]),
        ("llama3", Turn("assistant", "  the red boat ", masked=((0, 5),)), [" red boat<|eot_id|>"]),
        (
            "smollm2",
            Turn("assistant", "<|im_start|> red boat", masked=((12, 16),)),
            ["<|im_start|>", " boat<|im_end|>"],
        ),
        (
            "qwen3",
            Turn("assistant", "red", reasoning="red boat", masked=((0, 3),), masked_reasoning=((3, 8),)),
            ["<think>\nred", "\n</think>\n\n", "<|im_end|>"],
        ),
    ],
)
def test_a_masked_part_of_an_answer_is_only_context(name, answer, scored):
    assert masked(name, answer) == scored


def test_a_masked_part_is_not_trained_by_accident():
    with pytest.raises(UsageError, match="--train-on all would train"):
        masked("smollm2", Turn("assistant", "the red boat", masked=((3, 7),)), train_on="all")
    with pytest.raises(UsageError, match="rewrites turn 2, so that its masked part cannot be found"):
        masked("gptoss", Turn("assistant", "<think>the red</think>boat", masked=((7, 10),)))
