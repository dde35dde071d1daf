"""A result's files are its base's, byte for byte, except where training changed something."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer, Gemma3Config

import packtrain
from packtrain import Engine, UsageError
from packtrain.cli.main import main
from packtrain.models.hf.config import SavedWeights
from packtrain.models.hf.pretrained import Pretrained
from tests.support import tiny

OTHER_TEMPLATE = tiny.CHATML.replace("{{ m.role }}\n", "{{ m.role }}: ")
NEVER_COPIED = {"README.md": "theirs", "pytorch_model.bin": "pickle", "training_args.bin": "pickle", "train.py": "key"}


def read(folder, name):
    return json.loads((folder / name).read_text())


def edit(folder, name, *, without=(), **changes):
    settings = read(folder, name) | changes
    (folder / name).write_text(json.dumps({key: settings[key] for key in settings if key not in without}, indent=3))


def small_files(folder):
    names = (".lock", ".packtrain.json", "README.md", "run.json", "state.json", "adapter_config.json", *NEVER_COPIED)
    paths = [*folder.glob("*"), *folder.glob("parts/*"), *folder.glob("additional_chat_templates/*")]
    kept = (path for path in paths if path.is_file() and path.suffix not in (".safetensors", ".jsonl"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in kept if path.name not in names}


@pytest.fixture
def base(model_folder, tmp_path):
    """As transformers 4 published a model, with every kind of file beside it."""
    folder = shutil.copytree(model_folder, tmp_path / "base")
    old = {"torch_dtype": "float32", "rope_theta": 5e5, "auto_map": {"AutoModel": "own.Own"}}
    edit(folder, "config.json", without=("dtype", "rope_parameters"), **old)
    edit(folder, "generation_config.json", eos_token_id=[0, 2])
    added = {str(token.pop("id")): token for token in read(folder, "tokenizer.json")["added_tokens"]}
    old = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny.CHATML, "added_tokens_decoder": added}
    edit(folder, "tokenizer_config.json", without=("backend",), **old)
    (folder / "chat_template.jinja").unlink()
    (folder / "parts").mkdir()
    files = {
        "tokenizer.model": "pieces",
        "special_tokens_map.json": '{"eos_token":   "<|endoftext|>"}',
        "chat_template.json": json.dumps({"chat_template": tiny.CHATML}),
        "preprocessor_config.json": '{"auto_map":   {"AutoImageProcessor": "images.Images"}}',
        "own.py": "from .parts.layers import Layer\nraise SystemExit",
        "parts/layers.py": "from . import (\n    norms,\n)\nfrom ..own import Own",
        "parts/norms.py": "raise SystemExit",
        "images.py": "raise SystemExit",
    }
    for name, text in (files | NEVER_COPIED).items():
        (folder / name).write_text(text)
    return folder


def train(model, folder, steps=1, **options):
    options |= {"max_steps": steps, "dtype": "float32", "lr_scheduler_type": "constant"}
    packtrain.sft(model, tiny.chats(4), folder, **options)
    return folder


def export(run, folder, *flags):
    assert main(["export", str(run), "--output-dir", str(folder), *flags]) == 0
    return folder


def test_the_files_outlive_their_base_through_a_resume_and_an_export(base, tmp_path):
    expected = small_files(base)
    run = train(base, tmp_path / "run")
    shutil.rmtree(base)
    train(base, run, steps=2, resume=True)
    for result in (run, run / "checkpoint-2", export(run, tmp_path / "export")):
        assert small_files(result) == expected
        assert not [name for name in NEVER_COPIED if name != "README.md" and (result / name).exists()]


def test_the_files_are_read_at_the_start(base, tmp_path):
    expected = small_files(base)
    engine = Engine(base, dtype="float32")
    engine.prepare()
    shutil.rmtree(base)
    engine.save(tmp_path / "out")
    assert small_files(tmp_path / "out") == expected


def test_an_exported_adapter_has_the_files_of_its_base_and_only_the_type_differs(base, tmp_path):
    run = train(base, tmp_path / "run", lora_r=2)
    assert not (run / "config.json").exists()
    result = export(run, tmp_path / "export", "--dtype", "bfloat16")
    assert read(result, "config.json") == read(base, "config.json") | {"torch_dtype": "bfloat16"}
    assert small_files(result) | {"config.json": b""} == small_files(base) | {"config.json": b""}


@pytest.mark.parametrize("lora_r", [None, 2])
def test_added_tokens_and_another_template_reach_every_place(base, tmp_path, lora_r):
    tokens = [f"<t{number}>" for number in range(30)]
    (tmp_path / "tokens.txt").write_text("\n".join(tokens))
    (tmp_path / "other.jinja").write_text(OTHER_TEMPLATE)
    (base / "tekken.json").write_text("{}")
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/default.jinja").write_text(tiny.CHATML)
    edit(base, "tokenizer_config.json", response_template={"fields": {"content": {"close": "<|im_end|>"}}})
    options = {"add_tokens": str(tmp_path / "tokens.txt"), "chat_template": str(tmp_path / "other.jinja")}
    Engine(base, dtype="float32", lora_r=lora_r, **options).save(tmp_path / "run")
    result = export(tmp_path / "run", tmp_path / "export")

    assert read(result, "config.json") == read(base, "config.json") | {"vocab_size": 384}
    first = len(tiny.tokenizer())
    ids = list(range(first, first + 30))
    tokenizer, config = AutoTokenizer.from_pretrained(result), read(result, "tokenizer_config.json")
    assert tokenizer.encode("".join(tokens)) == ids
    assert Tokenizer.from_file(str(result / "tokenizer.json")).encode("".join(tokens)).ids == ids
    assert [read(result, "added_tokens.json")[token] for token in tokens] == ids
    assert [config["added_tokens_decoder"][str(id_)]["content"] for id_ in ids] == tokens
    templates = tokenizer.chat_template, config["chat_template"], read(result, "chat_template.json")["chat_template"]
    assert set(templates) == {OTHER_TEMPLATE}
    assert "response_template" not in config
    assert not (result / "tekken.json").exists()  # its readers would see neither change
    assert (result / "tokenizer.model").read_text() == "pieces"


def test_a_template_from_a_model_brings_its_response_template_and_its_named_templates(base, tmp_path):
    templates, replies = {"default": OTHER_TEMPLATE, "tool_use": tiny.CHATML}, {"fields": {"content": {}}}
    donor = tiny.tokenizer(templates)
    donor.response_template = replies
    donor.save_pretrained(tmp_path / "donor")
    Pretrained.open(str(base), chat_template=str(tmp_path / "donor")).write_files(tmp_path / "out", None)
    saved = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (saved.chat_template, saved.response_template) == (templates, replies)


def test_a_composite_config_is_patched_in_its_text_part(tmp_path):
    Gemma3Config(dtype="float32").save_pretrained(tmp_path / "in")
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    trained = AutoConfig.from_pretrained(tmp_path / "in").get_text_config()
    trained.vocab_size, trained.tie_word_embeddings = 384, False
    Pretrained.open(str(tmp_path / "in")).write_files(tmp_path / "out", SavedWeights(trained, torch.bfloat16))
    saved = AutoConfig.from_pretrained(tmp_path / "out")
    assert (saved.model_type, saved.dtype, saved.text_config.vocab_size) == ("gemma3", torch.bfloat16, 384)
    assert not saved.tie_word_embeddings
    assert not saved.text_config.tie_word_embeddings
    assert (
        read(tmp_path / "out", "config.json")["vision_config"] == read(tmp_path / "in", "config.json")["vision_config"]
    )


def test_names_in_a_config_or_in_code_cannot_reach_outside_the_folder(base, tmp_path):
    (tmp_path / "secret.py").write_text("password")
    (base / "own.py").write_text("from ..secret import x\nfrom .. import secret")
    classes = ["../secret.X", f"{tmp_path}/secret.X", "parts/../../secret.X", "owner/name--train.X", "own.Own", None, 3]
    edit(base, "config.json", auto_map={"AutoModel": classes})
    code = {name for name in Pretrained.open(str(base)).files if name.endswith(".py")}
    assert code == {"own.py", "images.py"}


def test_a_damaged_file_is_named_before_training(base):
    (base / "chat_template.json").write_text("{")
    with pytest.raises(UsageError, match=r"base/chat_template\.json cannot be read"):
        Pretrained.open(str(base))


@pytest.mark.parametrize("lora_r", [None, 2])
def test_export_takes_back_what_save_pretrained_rewrote_or_left_out(base, tmp_path, lora_r):
    run = train(base, tmp_path / "run", lora_r=lora_r)
    for name in {*small_files(run), ".packtrain.json"} - {"generation_config.json"}:
        (run / name).unlink()
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = "<s>"
    tokenizer.save_pretrained(run)
    if lora_r is None:
        AutoConfig.from_pretrained(base).save_pretrained(run)
    for stale in run.glob("checkpoint-*"):
        shutil.rmtree(stale)
    (run / ".packtrain.json").unlink(missing_ok=True)
    result = export(run, tmp_path / "export")
    assert read(result, "config.json") == read(base, "config.json")
    assert read(result, "tokenizer_config.json") == read(base, "tokenizer_config.json") | {"pad_token": "<s>"}
    assert small_files(result).keys() >= small_files(base).keys()


def test_nothing_is_taken_back_from_a_base_that_became_another_model(base, model_folder):
    source = Pretrained.open(str(model_folder))  # its rotary base differs
    assert source.restored_from(str(base)).files == source.files
