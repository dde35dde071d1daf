"""`export --format gguf`, with stand-ins for llama.cpp's programs. tests/slow/test_gguf.py has the real ones."""

import json
import shutil
import venv
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

import packtrain
from tests.support import seq2seq, tiny
from tests.support.llama_cpp import CONVERTER, header_of, stand_ins, write_program

GGUF = "export MODEL --output-dir out --format gguf --llama-cpp-dir 'llama cpp'"


@pytest.fixture
def tools(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return stand_ins(tmp_path / "llama cpp")


def test_the_converter_gets_the_merged_model_and_the_quantiser_gets_its_file(run, tools):
    assert run("sft --model MODEL --data chats.jsonl --output-dir run --max-steps 1 --lora-r 2")[0] == 0
    assert run(f"{GGUF.replace('MODEL', 'run')} --quantization Q4_K_M")[:2] == (0, "out\n")
    assert sorted(path.name for path in Path("out").iterdir()) == ["Modelfile", "README.md", "model.gguf"]
    header = header_of("out/model.gguf")
    assert (header["outtype"], header["quantised"], header["name"]) == ("f32", "Q4_K_M", "out")
    assert header["prefix"] == str(tools / ".venv")

    assert packtrain.export("run", "merged") == "merged"
    torch.testing.assert_close(load_file(tools / "seen/model.safetensors"), load_file("merged/model.safetensors"))
    assert 'PARAMETER stop "<|im_end|>"' in Path("out/Modelfile").read_text().splitlines()


@pytest.mark.parametrize(("options", "outtype"), [({"dtype": "bfloat16"}, "bf16"), ({"quantization": "F16"}, "f16")])
def test_a_float_type_needs_no_quantiser(tools, model_folder, options, outtype):
    shutil.rmtree(tools / "build")
    packtrain.export(model_folder, Path("-out; $x"), format="gguf", llama_cpp_dir=tools, **options)
    header = header_of("-out; $x/model.gguf")
    assert (header["outtype"], header["name"], header.get("quantised")) == (outtype, "-out; $x", None)


def test_the_programs_are_found_on_the_path_and_do_not_see_our_pythonpath(run, tools, tmp_path, monkeypatch):
    (tools / ".venv").rename("environment")
    (tools / "build/bin").rename("bin")
    Path("bin", CONVERTER).symlink_to(tools / CONVERTER)
    Path("ours").mkdir()
    Path("ours/transformers.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "ours"))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{tmp_path}/environment/bin")
    assert run("export MODEL --output-dir out --format gguf --quantization q8_0")[0] == 0
    assert header_of("out/model.gguf")["prefix"] == str(tmp_path / "environment")


def test_what_is_missing_is_named_before_the_model_is_opened(run, tools, monkeypatch):
    monkeypatch.setattr("packtrain.tools.export.open_model", Mock(side_effect=AssertionError))
    venv.create("bare", symlinks=True)
    shutil.rmtree(tools / "build")
    for line, *messages in (
        ("export MODEL --output-dir out --format gguf", "is not on PATH", "git clone"),
        (GGUF.replace("llama cpp", "elsewhere"), "is not in elsewhere", "git clone"),
        (f"{GGUF} --llama-cpp-python ./none", "./none was not found", "python3 -m venv"),
        (f"{GGUF} --llama-cpp-python bare/bin/python", "No module named 'sentencepiece'", "pip install -r"),
        (f"{GGUF} --quantization q4_0", "llama-quantize is neither", "cmake --build"),
        (f"{GGUF} --quantization q9", "q4_k_m"),
        ("export MODEL --output-dir out --quantization q8_0", "needs --format gguf"),
        ("export MODEL --format gguf", "--output-dir is required"),
    ):
        status, _, errors = run(line)
        assert status == 2
        assert [message for message in messages if message not in errors] == []
    assert not Path("out").exists()


@pytest.mark.parametrize("program", [CONVERTER, "build/bin/llama-quantize"])
def test_a_failure_shows_the_last_lines_as_plain_text_and_leaves_nothing(run, tools, program):
    source = r"""
if "--help" not in sys.argv:
    Path(next(word for word in reversed(sys.argv) if word.endswith(".gguf"))).write_bytes(b"GGUF, half")
    sys.stdout.buffer.write(b"first\n" + b"more\n" * 50 + b"\x1b[31mnot supported\x1b[0m \x1b]0;title\x07\xff\n")
    sys.exit(3)
"""
    write_program(tools / program, source)
    status, output, errors = run(f"{GGUF} --quantization q8_0")
    assert (status, output) == (1, "")
    assert "status 3" in errors
    assert "\n  not supported \\x1b]0;title" in errors
    assert "first" not in errors
    assert {path for path in Path().rglob("*") if tools.name not in path.parts} == {Path("chats.jsonl")}


def test_a_program_that_writes_no_gguf_file_has_failed(run, tools):
    write_program(tools / CONVERTER, "")
    status, _, errors = run(GGUF)
    assert (status, "wrote no GGUF file" in errors, Path("out").exists()) == (1, True, False)


def test_an_earlier_result_stays(run, tools):
    assert run(GGUF)[0] == 0
    before = Path("out/model.gguf").read_bytes()
    assert run(f"{GGUF} --quantization q8_0")[0] == 2
    assert Path("out/model.gguf").read_bytes() == before


def test_only_a_causal_model_is_converted(run, tools):
    seq2seq.save_model(Path("t5"), "t5")
    status, _, errors = run(GGUF.replace("MODEL", "t5"))
    assert (status, "--format gguf needs a causal" in errors) == (2, True)


def test_the_converter_gets_no_code_that_the_user_has_not_trusted(run, tools, model_folder):
    config = shutil.copytree(model_folder, Path("coded")) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": {"AutoTokenizer": ["own.Own", None]}}))
    Path("coded/own.py").write_text("")
    for flags, is_there in (("", False), ("--trust-remote-code", True)):
        assert run(f"{GGUF.replace('MODEL', 'coded')} {flags}")[0] == 0
        assert (tools / "seen/own.py").exists() == is_there
        assert ("auto_map" in (tools / "seen/tokenizer_config.json").read_text()) == is_there
        shutil.rmtree("out")


def test_no_stop_text_adds_a_directive(run, tools, model_folder):
    refused = ['"\nSYSTEM x\n"', '"""\nSYSTEM x', "a\rSYSTEM x", "\0"]
    stops = ["[END]", "[END]", "\n\nUser: ", 'say "bye"', *refused]
    config = shutil.copytree(model_folder, Path("stops")) / "generation_config.json"
    config.write_text(json.dumps({"eos_token_id": [], "stop_strings": stops}))
    status, _, errors = run(GGUF.replace("MODEL", "stops"))
    assert (status, errors.count("A Modelfile cannot hold")) == (0, len(refused))
    assert Path("out/Modelfile").read_text().partition("TEMPLATE")[0] == (
        'FROM ./model.gguf\nPARAMETER stop "[END]"\nPARAMETER stop "\n\nUser: "\nPARAMETER stop """say "bye""""\n'
    )


def test_the_modelfile_has_the_system_prompt_that_the_template_adds(run, tools, model_folder):
    default = "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nBe kind.<|im_end|>\\n' }}{% endif %}"
    (shutil.copytree(model_folder, Path("kind")) / "chat_template.jinja").write_text(default + tiny.CHATML)
    assert run(GGUF.replace("MODEL", "kind"))[0] == 0
    assert Path("out/Modelfile").read_text().count(r'"<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\n"') == 1
