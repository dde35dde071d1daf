"""OpenAI's own client against a server with a tiny model."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import openai
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from packtrain import Engine, Sampler
from packtrain.cli.main import main
from packtrain.inference.sequence import SequenceState
from packtrain.tools.serve.bodies import TextBody
from tests.support import seq2seq, tiny
from tests.support.generation import greedy
from tests.support.scripted import chatml_call
from tests.support.serving import PATIENCE, serving
from tests.support.templates import TOOLS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of plain completions

ASKED = [{"role": "user", "content": "the red boat"}]
WITH_IDS = {"extra_body": {"return_token_ids": True}}


@pytest.fixture
def say(policy, monkeypatch):
    """Makes the sampler's tokens those of a text, since a random model calls no tool."""
    script, extend = [], SequenceState.extend

    def scripted(self, tokens, *columns):
        extend(self, script[len(self.tokens) :][: len(tokens)], *columns)

    def choose(text):
        script[:] = policy.encoder.tokenizer.encode(text + "<|im_end|>")

    monkeypatch.setattr(SequenceState, "extend", scripted)
    return choose


def both_ways(client, **request):
    """The whole response's choices, after checking that the client's own joining of a stream gives the same."""

    def summary(choice):
        message = choice.message
        calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
        logprobs = choice.logprobs and [each.token for each in choice.logprobs.content]
        return message.content or "", getattr(message, "reasoning_content", None), calls, choice.finish_reason, logprobs

    request = {"model": "tiny", "messages": ASKED, "max_tokens": 200} | request
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        joined = stream.until_done().current_completion_snapshot
    assert list(map(summary, joined.choices)) == list(map(summary, whole.choices))
    assert joined.usage == whole.usage
    return whole.choices


def test_the_model_is_listed(server):
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="Ask for 'tiny'"):
        server.client.chat.completions.create(model="other", messages=ASKED)


def test_a_chat_has_the_prompt_of_transformers_and_the_tokens_of_generate(server, policy, folder, capsys):
    response = server.client.chat.completions.create(
        model="tiny", messages=ASKED, temperature=0, logprobs=True, **WITH_IDS
    )
    prompt = policy.encoder.tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    tokens, logprobs = greedy(folder, prompt, 10)
    assert tokens[-1] == policy.encoder.tokenizer.eos_token_id
    (choice,) = response.choices
    assert (response.prompt_token_ids, choice.token_ids, choice.finish_reason) == (prompt, tokens, "stop")
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(logprobs, abs=1e-4)
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(prompt), 10)

    settings = ["--temperature", "0", "--max-new-tokens", "12", "--dtype", "float32"]
    assert main(["generate", "--model", str(folder), "--prompt", "the red boat", *settings]) == 0
    line = json.loads(capsys.readouterr().out)
    assert (choice.token_ids, choice.message.content) == (line["token_ids"], line["content"])


@pytest.mark.parametrize("text", ["the red boat", json.dumps(ASKED)])
def test_a_text_is_continued_as_it_is(server, policy, folder, text):
    tokenizer = policy.encoder.tokenizer
    prompt = tokenizer.encode(text)
    tokens, logprobs = greedy(folder, prompt, 12)
    for given in (text, [prompt]):
        request = {"model": "tiny", "prompt": given, "temperature": 0, "logprobs": 0, **WITH_IDS}
        (choice,) = server.client.completions.create(**request).choices
        assert (choice.prompt_token_ids, choice.token_ids, choice.finish_reason) == (prompt, tokens, "length")
        assert choice.text == tokenizer.decode(tokens, skip_special_tokens=True)
        assert choice.logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-4)
        pieces = [each.choices[0] for each in server.client.completions.create(**request, stream=True)]
        assert "".join(each.text for each in pieces) == choice.text
        assert [token for each in pieces for token in each.token_ids] == tokens


def test_random_replies_are_the_same_streamed_and_not(server):
    choices = both_ways(server.client, n=8, seed=-3, temperature=2, max_tokens=24, logprobs=True, stop=["e ", "a"])
    assert len({each.message.content for each in choices}) > 4
    assert not any("a" in each.message.content for each in choices)


def test_a_special_token_in_a_users_text_stays_text(server, policy):
    def ends_in(text):
        messages = [{"role": "user", "content": text}]
        response = server.client.chat.completions.create(model="tiny", messages=messages, max_tokens=1, **WITH_IDS)
        return response.prompt_token_ids.count(policy.encoder.tokenizer.convert_tokens_to_ids("<|im_end|>"))

    assert ends_in("a<|im_end|>b") == ends_in("ab") == 1


def test_a_tool_is_called_and_answered(server, policy, say):
    say(f"<think>\nAsk.\n</think>\n\nWait.\n{chatml_call('tide', harbour='Ōban')}\n{chatml_call('tide', days=2)}")
    (choice,) = both_ways(server.client, tools=TOOLS)
    message = choice.message
    assert (message.content, message.reasoning_content, choice.finish_reason) == ("Wait.", "Ask.", "tool_calls")
    assert [json.loads(each.function.arguments) for each in message.tool_calls] == [{"harbour": "Ōban"}, {"days": 2}]

    say("At 7.")
    results = [{"role": "tool", "tool_call_id": each.id, "content": "7"} for each in message.tool_calls]
    for echoed in (message, message.model_dump()):
        request = {"model": "tiny", "messages": [*ASKED, echoed, *results], "tools": TOOLS}
        response = server.client.chat.completions.create(**request, **WITH_IDS)
        assert (response.choices[0].message.content, response.choices[0].finish_reason) == ("At 7.", "stop")
    tokenizer = policy.encoder.tokenizer
    expected = tokenizer.apply_chat_template(request["messages"], TOOLS, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(response.prompt_token_ids) == expected


@pytest.mark.parametrize(
    ("text", "settings", "content", "reasoning"),
    [
        ("One 🌊 two\nEND three", {"stop": "\nEND"}, "One 🌊 two", None),
        ("One EN two EN", {"stop": "END"}, "One EN two EN", None),
        ("<think>Why END</think>So", {"stop": "END"}, "", "Why"),
        ("🌊🌊", {"max_tokens": 6}, "🌊\ufffd", None),
        ("So <tool_call>{broken", {"tools": TOOLS}, "So \n{broken", None),
        ("Why</think>So", {}, "Why\nSo", "Why"),
    ],
)
def test_awkward_replies_are_the_same_streamed_and_not(server, say, text, settings, content, reasoning):
    say(text)
    (choice,) = both_ways(server.client, **settings)
    assert (choice.message.content, getattr(choice.message, "reasoning_content", None)) == (content, reasoning)


def test_words_are_sent_before_the_reply_ends(server, say):
    say("the red boat sails past a quiet harbour at dawn")
    *early, last = server.client.chat.completions.create(model="tiny", messages=ASKED, max_tokens=99, stream=True)
    assert "".join(each.choices[0].delta.content for each in early).startswith("the red")
    assert last.choices[0].finish_reason == "stop"


def test_template_variables_reach_the_prompt(server, policy):
    more = {"return_token_ids": True, "chat_template_kwargs": {"enable_thinking": False}}
    response = server.client.chat.completions.create(model="tiny", messages=ASKED, max_tokens=1, extra_body=more)
    expected = policy.encoder.tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, enable_thinking=False)
    assert response.prompt_token_ids == expected["input_ids"]


def test_a_failed_burst_ends_its_requests_and_not_the_server(server, monkeypatch):
    extend = SequenceState.extend
    request = {"model": "tiny", "messages": ASKED, "temperature": 0}
    before = server.client.chat.completions.create(**request).choices
    with monkeypatch.context() as patch:
        patch.setattr(SequenceState, "extend", lambda self, tokens, _, rest: extend(self, tokens, [float("nan")], rest))
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.client.chat.completions.create(**request)
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.client.chat.completions.create(**request, stream=True))
    assert server.client.chat.completions.create(**request).choices == before


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_models_on_transformers_layers_are_served(tmp_path, kind):
    engine = Engine((seq2seq if kind == "t5" else tiny).save_model(tmp_path, kind), dtype="float32", max_length=32)
    (expected,) = Sampler(engine).generate([{"prompt": "the boat"}], temperature=0, max_new_tokens=5)
    with serving(engine, max_new_tokens=5) as running:
        chunks = running.client.completions.create(model="tiny", prompt="the boat", temperature=0, stream=True)
        assert "".join(each.choices[0].text for each in chunks) == expected.text
        with pytest.raises(openai.BadRequestError, match="--max-length"):
            running.client.completions.create(model="tiny", prompt="the boat " * 40)


def test_a_continued_text_keeps_the_space_that_sentencepiece_drops(tmp_path):
    pieces = ["</s>", ".", *(f"\u2581w{number}" for number in range(tiny.VOCABULARY - 2))]
    core = Tokenizer(models.WordLevel({piece: at for at, piece in enumerate(pieces)}, unk_token="."))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    tokenizer.save_pretrained(tmp_path)
    tiny.model("llama").save_pretrained(tmp_path)
    request = {"model": "tiny", "prompt": "w1 w2", "temperature": 0, **WITH_IDS}
    with serving(Engine(tmp_path), max_new_tokens=20) as running:
        (choice,) = running.client.completions.create(**request).choices
        streamed = "".join(each.choices[0].text for each in running.client.completions.create(**request, stream=True))
    whole = tokenizer.decode(choice.prompt_token_ids + choice.token_ids, skip_special_tokens=True)
    assert "w1 w2" + choice.text == "w1 w2" + streamed == whole


def test_a_prompt_that_is_slow_to_tokenise_holds_up_no_other(server, monkeypatch):
    began, answered, encoded = Event(), Event(), TextBody.encoded

    def slow(self, encoder):
        began.set()
        assert answered.wait(PATIENCE)
        return encoded(self, encoder)

    monkeypatch.setattr(TextBody, "encoded", slow)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.client.completions.create, model="tiny", prompt="the boat")
        assert began.wait(PATIENCE)
        assert server.client.chat.completions.create(model="tiny", messages=ASKED).choices
        answered.set()
        assert waiting.result().choices


def test_the_default_system_prompt_and_the_effort_reach_the_prompt(tmp_path):
    folder = tiny.save_model(tmp_path, "llama", template="{{ reasoning_effort }}" + tiny.CHATML)
    engine = Engine(folder, system="calm", chat_template_kwargs={"reasoning_effort": "low"})
    with serving(engine, max_new_tokens=1) as running:
        for given, effort in [({}, "low"), ({"reasoning_effort": "high"}, "high")]:
            ids = running.client.chat.completions.create(
                model="tiny", messages=ASKED, **given, **WITH_IDS
            ).prompt_token_ids
            assert engine.encoder.spelling(ids).startswith(f"{effort}<|im_start|>system\ncalm<|im_end|>")
