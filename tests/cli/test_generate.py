import base64
import json
import struct

import pytest

import packtrain
from packtrain.cli.main import main
from packtrain.config.commands import GenerateOptions
from packtrain.config.parsing import parse
from packtrain.tools.generate import generate
from tests.support import tiny
from tests.support.generation import greedy

QUESTIONS = [" ".join(tiny.WORDS[: 1 + at % 9]) for at in range(12)]


@pytest.fixture
def printed(model_folder, capsys):
    def run(command, *arguments):
        assert main([command, "--model", str(model_folder), *map(str, arguments)]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.fixture
def data(tmp_path):
    rows = [{"question": each, "answer": "unused"} for each in QUESTIONS]
    return tiny.write_jsonl(tmp_path / "rows.jsonl", [*rows[:3], {"question": "boat " * 90, "answer": "a"}, *rows[3:]])


def test_a_prompt_is_a_users_turn(model_folder, printed):
    (line,) = printed("generate", "--prompt", "the red boat", "--temperature=0", "--max-new-tokens=9", "--logprobs")
    chat = tiny.tokenizer().apply_chat_template(
        [{"role": "user", "content": "the red boat"}], add_generation_prompt=True
    )
    tokens, logprobs = greedy(model_folder, chat["input_ids"], 9)
    assert line.pop("logprobs") == pytest.approx(logprobs, abs=1e-4)
    text = tiny.tokenizer().decode(tokens, skip_special_tokens=True)
    parts = {"content": text.strip(), "reasoning_content": None, "tool_calls": []}
    assert line == {"row": 1, "text": text, **parts, "token_ids": tokens, "finish_reason": "length"}


def test_lines_keep_the_rows_order_however_they_are_batched(printed, data):
    flags = "--data", data, "--max-length=60", "--num-generations=2", "--stop-token-ids", *range(40, 60)
    lines = printed("generate", *flags)
    assert [line["row"] for line in lines] == sorted([*range(1, 14), *range(1, 4), *range(5, 14)])
    assert lines[6] == {"row": 4, "dropped": "the prompt fills --max-length"}
    assert len({len(line.get("token_ids", ())) for line in lines}) > 5
    assert printed("generate", *flags, "--max-sequences=3") == lines != printed("generate", *flags, "--seed=1")


def test_data_shows_the_prompts(printed, data):
    (report,) = printed("data", "--data", data, "--prompts", "--json", "--max-length=60")
    (stretch,) = report["samples"][0]["sequences"][0]["stretches"]
    assert stretch == {"text": "<|im_start|>user\nthe<|im_end|>\n<|im_start|>assistant\n", "scored": False}
    assert report["dropped"] == {"the prompt fills --max-length": 1}


def test_base64_lines_hold_the_same_and_are_read_back(model_folder, printed, data, tmp_path):
    flags = "--data", data, "--max-length=60", "--max-new-tokens=7", "--logprobs"
    plain, compact = printed("generate", *flags), printed("generate", *flags, "--base64")
    scores = printed("score", "--data", saved := tiny.write_jsonl(tmp_path / "samples.jsonl", compact))
    assert "dropped" in scores.pop(3).keys() & plain.pop(3).keys() & compact.pop(3).keys()
    for line, other, score in zip(plain, compact, scores, strict=True):
        for key, code in (("token_ids", "I"), ("logprobs", "f")):
            assert base64.b64decode(other[key]["base64"]) == struct.pack(f"<{len(line[key])}{code}", *line[key])
        assert score == pytest.approx({"logprob": sum(line["logprobs"]), "tokens": len(line["logprobs"])}, abs=1e-3)
    assert packtrain.sft(model_folder, saved, tmp_path / "run", max_steps=1)["step"] == 1


def test_it_samples_from_a_run_in_progress(model_folder, tmp_path, capsys):
    path = str(tmp_path / "live")
    engine = packtrain.Engine(model_folder, share_weights=path, learning_rate=0.05, lora_r=4)
    engine.forward_backward(tiny.documents([30]))
    engine.step()
    assert main(["generate", "--attach", path, "--prompt=the boat", "--temperature=0", "--max-new-tokens=9"]) == 0
    samplers = packtrain.Sampler(engine), packtrain.Sampler(model_folder)
    trained, start = (each.generate(["the boat"], temperature=0, max_new_tokens=9)[0].token_ids for each in samplers)
    assert json.loads(capsys.readouterr().out)["token_ids"] == trained != start
    engine.close()


def test_no_line_comes_from_weights_that_have_changed(model_folder, data, tmp_path):
    engine = packtrain.Engine(model_folder, share_weights=tmp_path / "live")
    engine.forward_backward(tiny.documents([30]))
    lines = generate(
        parse(
            GenerateOptions,
            {"attach": tmp_path / "live", "data": data, "hold_seconds": 0.1, "max_sequences": 1, "max_new_tokens": 2},
        )
    )
    assert next(lines)[0]["row"] == 1
    engine.step()
    with pytest.raises(TimeoutError):
        next(lines)
    engine.close()


def test_the_rows_before_a_bad_one_are_finished(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("packtrain.data.sources._SAMPLE_ROWS", 2)
    monkeypatch.setattr("packtrain.data.preparation.TASK_ROWS", 2)
    (data := tmp_path / "rows.jsonl").write_text('{"question": "the boat"}\n' * 6 + '{"question": \n')
    assert main(["generate", "--model", str(model_folder), "--data", str(data), "--max-new-tokens=2"]) == 2
    printed, said = capsys.readouterr()
    assert (len(printed.splitlines()), "line 7" in said) == (6, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt=a"], "either --model or --attach"),
        (["--model=m"], "either --data or --prompt"),
        (["--model=m", "--prompt=a", "--top-p=2"], "--top-p cannot be"),
        (["--attach=/nowhere/live", "--prompt=a"], "/nowhere/live"),
    ],
)
def test_mistakes(arguments, message, capsys):
    assert main(["generate", *arguments]) == 2
    assert message in capsys.readouterr().err
