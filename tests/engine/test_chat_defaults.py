"""`system` and `chat_template_kwargs`, against rows that state the same, and against transformers on the result."""

import json
import random

import pytest
from transformers import AutoTokenizer

import packtrain
from packtrain import Engine, UsageError
from packtrain.cli.main import main
from packtrain.data.prompts import prompt_of, stops_of
from packtrain.data.sources import read_document
from packtrain.data.templates.defaults import ChatDefaults, split_defaults
from packtrain.data.transcript import Transcript
from tests.support import tiny
from tests.support.data import trl_template, trl_templates
from tests.support.runs import repeatable_metrics_of
from tests.support.templates import encoder_of, renderings, turn

SYSTEM = "Be {{ brief }} %} \"now\",\n\\ é \U0001f6a2 and give a 'type'. VALUE NAME"
VARIABLES = {"enable_thinking": False}
QUESTION = [turn("user", "Hi")]
STATED = [turn("system", SYSTEM), *QUESTION]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("m"), "llama", template=trl_template("qwen3").read_text("utf-8"))


def test_a_run_equals_one_on_rows_that_state_them_and_its_model_keeps_them_everywhere(folder, tmp_path, capsys):
    rows = [*tiny.chats(3), {"messages": [turn("system", "Its own"), *QUESTION, turn("assistant", "Yes")]}]
    stated = [row | {"system": SYSTEM} for row in rows[:3]] + rows[3:]
    stated = [row | {"chat_template_kwargs": VARIABLES} for row in stated]
    common = {"batch_size": 4, "max_steps": 2, "lora_r": 2, "lr_scheduler_type": "constant"}
    data, run = tiny.write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    packtrain.sft(folder, data, tmp_path / "plain", **common)  # whose cached tokens must not be used
    packtrain.sft(folder, stated, tmp_path / "stated", **common | {"max_steps": 3})
    packtrain.sft(folder, data, run, system=SYSTEM, chat_template_kwargs=VARIABLES, **common)
    for change in ({"system": "Another"}, {"chat_template_kwargs": {"enable_thinking": True}}):
        with pytest.raises(UsageError, match="was started with"):
            packtrain.sft(output_dir=run, resume=True, max_steps=3, **change)
    packtrain.sft(output_dir=run, resume=True, max_steps=3)
    assert repeatable_metrics_of(run) == repeatable_metrics_of(tmp_path / "stated")

    def ids(model, messages, **variables):
        tokenizer = AutoTokenizer.from_pretrained(model)
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]

    def prompt(model, messages, **options):
        return prompt_of(messages, "row", Engine(model, **options).encoder).tokens.tolist()

    expected = ids(folder, STATED, **VARIABLES)
    assert ids(run, QUESTION) == ids(packtrain.export(run, tmp_path / "merged"), QUESTION) == expected
    assert prompt(run, QUESTION) == expected
    own = [turn("system", "Its own"), *QUESTION]
    assert ids(run, own, enable_thinking=True) == ids(folder, own)
    assert prompt(run, {"prompt": own, "chat_template_kwargs": {"enable_thinking": True}}) == ids(folder, own)
    assert prompt(run, QUESTION, system="Its own") == ids(folder, own, **VARIABLES)
    assert prompt(run, QUESTION, system="", chat_template_kwargs={}) == ids(folder, QUESTION)

    capsys.readouterr()
    flags = ["--system", SYSTEM, "--chat-template-kwargs", json.dumps(VARIABLES), "--max-new-tokens", "1"]
    assert main(["generate", "--model", str(folder), "--prompt", "Hi", "--base64", *flags]) == 0
    (sequence,) = (
        Engine(folder)
        .encoder.encode_document(read_document(json.loads(capsys.readouterr().out), "line"))
        .examples[0]
        .sequences
    )
    assert sequence.tokens.tolist()[:-1] == expected


def test_an_episode_has_them_in_every_context(folder):
    encoder = Engine(folder, system=SYSTEM, chat_template_kwargs=VARIABLES).encoder
    transcript = Transcript(encoder, prompt_of(QUESTION, "row", encoder).chat, stops_of(encoder), None)
    plain = AutoTokenizer.from_pretrained(folder)
    assert (
        transcript.context.tolist()
        == plain.apply_chat_template(STATED, add_generation_prompt=True, **VARIABLES)["input_ids"]
    )


@pytest.mark.parametrize("share", [slice(0, None, 12), pytest.param(slice(None), marks=pytest.mark.full)])
def test_transformers_renders_the_stored_defaults_as_it_does_stated_ones(share):
    header, tokenizer, compared = ChatDefaults(SYSTEM, VARIABLES).header, tiny.tokenizer(), 0
    for path in trl_templates()[share]:
        tokenizer.chat_template = source = path.read_text("utf-8")
        expected = list(renderings(tokenizer, STATED, add_generation_prompt=True, **VARIABLES))
        tokenizer.chat_template = header + source
        assert list(renderings(tokenizer, QUESTION, add_generation_prompt=True)) == expected, path.stem
        compared += bool(expected)
    assert compared > 10


def test_any_value_is_read_back_and_reaches_the_template_unchanged():
    draw = random.Random(0)

    def text():
        pieces = ["%}", "{% endif %}\n", "#}", "}}", '"', "'", "\\", "\r\n", "\0", "\u2028", "\U0001f6a2", "a", "NAME"]
        return "".join(draw.choices(pieces, k=draw.randint(1, 6)))

    def value(depth):
        if depth and draw.random() < 0.6:
            return draw.choice([[value(depth - 1), value(0)], {text(): value(depth - 1)}])
        return draw.choice([None, True, False, -3, 1e-7, text()])

    body = "\n{{ [mode, messages[0].content] | tojson }}"
    tokenizer = tiny.tokenizer()
    for _ in range(100):
        defaults = ChatDefaults(text(), {"mode": value(3)})
        assert split_defaults(defaults.header + body) == (defaults, body)
        written = tokenizer.apply_chat_template(QUESTION, chat_template=defaults.header + body, tokenize=False)
        assert json.loads(written) == [defaults.variables["mode"], defaults.system]


def test_a_header_that_the_user_has_rewritten_is_rendered_as_any_template():
    source = ChatDefaults("Calm").header.replace("['system', 'developer']", "['system']") + tiny.CHATML
    assert split_defaults(source) == (ChatDefaults(), source)
    encoder = encoder_of(tiny.tokenizer(source))
    assert encoder.spelling(prompt_of("Hi", "row", encoder).tokens.tolist()).count("Calm") == 1


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (None, {"system": "Calm"}, "needs a chat template"),
        (
            tiny.CHATML.replace("in messages", "in messages if m.role != 'system'"),
            {"system": "Calm"},
            "takes no system",
        ),
        ("{{ mood }}" + tiny.CHATML, {"chat_template_kwargs": {"moods": 1}}, "never reads. Did you mean 'mood'"),
        (tiny.CHATML, {"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        (tiny.CHATML, {"system": "\udcff"}, "give text in UTF-8"),
    ],
)
def test_what_the_template_would_ignore_is_refused(tmp_path, template, options, message):
    with pytest.raises(UsageError, match=message):
        Engine(tiny.save_model(tmp_path, "llama", template=template), **options)


def test_a_raw_prompt_is_not_trained_without_the_system_prompt(job):
    job["data"] = [{"prompt": "the red", "completion": " boat"}]
    with pytest.raises(UsageError, match="question=prompt"):
        packtrain.sft(**job, system="Calm")
    assert packtrain.sft(**job, system="Calm", columns="question=prompt")["step"] == 2
