"""A model that has learnt some replies by heart gives them back in their parts, to users and to rewards."""

import json

import pytest

import packtrain
from packtrain.cli.main import main
from tests.support import tiny
from tests.support.runs import metrics_of
from tests.support.templates import TOOLS, tokenizer_for, turn

THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
SUM = {"messages": [turn("user", "3+4?"), turn("assistant", "7", "Perhaps \\boxed{9}?")], **THINKING}
CALL = {"messages": [turn("user", "Tide?"), turn("assistant", "", calls=[{"days": 2}])], "tools": TOOLS}


def taught(folder, tokenizer, rows):
    tiny.model("llama", vocab_size=len(tokenizer)).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    settings = {"max_steps": 60, "learning_rate": 1e-2, "lr_scheduler_type": "constant", "dtype": "float32"}
    assert packtrain.sft(folder / "base", rows, folder / "model", **settings)["loss"] < 0.05
    return folder / "model"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return taught(tmp_path_factory.mktemp("replies"), tokenizer_for("gemma4_v10"), [SUM, CALL])


def test_generate_gives_content_reasoning_and_calls_apart(model, tmp_path, capsys):
    data = tiny.write_jsonl(tmp_path / "prompts.jsonl", [SUM, CALL])
    assert main(["generate", "--model", str(model), "--data", str(data), "--temperature", "0"]) == 0
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    call = {"type": "function", "function": {"name": "tide", "arguments": {"days": 2}}}
    assert [
        (each["content"], each["reasoning_content"], each["tool_calls"], each["finish_reason"]) for each in lines
    ] == [
        ("7", "Perhaps \\boxed{9}?", [], "stop"),
        ("", None, [call], "stop"),
    ]


@pytest.mark.parametrize(
    ("stop", "content", "reasoning"), [([], "7", "Perhaps \\boxed{9}?"), (["P", "9"], "", "Perhaps \\boxed{9")]
)
def test_a_reply_that_the_prompt_began_has_the_parts_of_the_whole_turn(model, stop, content, reasoning):
    row = SUM | {"messages": [turn("user", "3+4?"), turn("assistant", "", "Perhaps")]}
    sampler = packtrain.Sampler(model, dtype="float32")
    (found,) = sampler.generate([row], continue_final_message=True, temperature=0, stop=stop)
    assert (found.content, found.reasoning_content) == (content, reasoning)
    assert found.text.startswith(" \\boxed{9")


REPLY = "<|channel>thought\nPerhaps \\boxed{9}?\n<channel|>7<turn|>"


@pytest.mark.parametrize(("answer", "cut", "expected"), [(7, 0, 1), (9, 0, 0), (7, 1, 0), (9, 3, 0)])
def test_number_grades_only_the_finished_answer(model, tmp_path, answer, cut, expected):
    """Less one token, the reply lacks only its stop. Less three, it is still reasoning."""
    seen = []

    def spy(completions):
        seen.extend(completions)
        return [0, 1]

    length = len(tokenizer_for("gemma4_v10").encode(REPLY)) - cut
    settings = {"batch_size": 2, "num_generations": 2, "temperature": 0.05, "max_completion_length": length}
    packtrain.grpo(model, [SUM | {"answer": answer}], tmp_path, reward=["number", spy], max_steps=1, **settings)
    assert metrics_of(tmp_path)[0]["rewards/number/mean"] == expected
    content = "" if cut == 3 else "7"
    assert seen[0] == [{"role": "assistant", "content": content, "reasoning_content": "Perhaps \\boxed{9}?"}]


def test_a_stop_in_plain_text_ends_a_reply_and_is_no_part_of_it(tmp_path):
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|im_end|>", " [END]"))
    model = taught(tmp_path, tokenizer, [{"question": "Tide?", "answer": "at dawn"}])
    (model / "generation_config.json").unlink()  # the template alone says how a turn ends
    sampler = packtrain.Sampler(model)
    (reply,) = sampler.generate(["Tide?"], temperature=0, max_new_tokens=30)
    assert (reply.text, reply.content, reply.finish_reason) == ("at dawn ", "at dawn", "stop")
    assert tokenizer.decode(reply.token_ids) == "at dawn [END]"
    assert sampler.generate(["Tide?"], temperature=0, max_new_tokens=30, ignore_eos=True)[0].finish_reason == "length"


def test_generated_ids_are_refused_for_a_model_with_another_vocabulary(model_folder, tmp_path, capsys):
    assert main(["generate", "--model", str(model_folder), "--prompt", "Hi", "--max-new-tokens", "4", "--base64"]) == 0
    line = json.loads(capsys.readouterr().out)
    other = tiny.save_model(tmp_path / "other", "llama")
    definition = json.loads((other / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(definition))

    def status(model, row):
        return main(["data", "--model", str(model), "--data", str(tiny.write_jsonl(tmp_path / "ids.jsonl", [row]))])

    assert (status(model_folder, line), status(other, line)) == (0, 2)
    assert "with another tokenizer" in capsys.readouterr().err
    assert status(other, {key: value for key, value in line.items() if not key.startswith("vocabulary")}) == 0
