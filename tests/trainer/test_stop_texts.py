"""A template whose turns end in plain text: the stop is kept wherever the model goes."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packtrain
from packtrain import Engine, Sampler, UsageError, attach
from packtrain.cli.main import main
from tests.support import tiny

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}[END]{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
CHAT = [{"role": "user", "content": "the boat"}, {"role": "assistant", "content": "sails"}]


def stop_strings_in(folder):
    return json.loads((folder / "generation_config.json").read_text()).get("stop_strings")


def with_stop_strings(folder, stated, family="llama", **overrides):
    tiny.save_model(folder, family, template=TEMPLATE, **overrides)
    (folder / "generation_config.json").write_text(json.dumps({"stop_strings": stated}))
    return folder


@pytest.mark.parametrize("options", [{}, {"lora_r": 8}], ids=["full", "lora"])
def test_results_checkpoints_and_exports_keep_the_stop_and_transformers_stops_there(tmp_path, options):
    base, run, merged = with_stop_strings(tmp_path / "base", "zzz"), tmp_path / "run", tmp_path / "merged"
    packtrain.sft(base, [{"messages": CHAT}], run, max_steps=40, learning_rate=1e-2, save_steps=20, **options)
    assert main(["export", str(run), "--output-dir", str(merged)]) == 0
    for folder in (run, run / "checkpoint-20", merged):
        assert stop_strings_in(folder) == ["zzz", "[END]"]
        assert Engine(folder).stops == {"zzz", "[END]"}

    tokenizer = AutoTokenizer.from_pretrained(merged)
    prompt = torch.tensor([tokenizer.encode("[user] the boat[END][assistant]")])
    written = AutoModelForCausalLM.from_pretrained(merged).generate(prompt, max_new_tokens=30, tokenizer=tokenizer)
    assert tokenizer.decode(written[0, prompt.shape[1] :]) == " sails[END]"


def test_an_engine_learns_the_stop_from_its_rows_and_tells_its_readers(tmp_path, tmp_path_factory):
    base, path = tiny.save_model(tmp_path / "base", "llama", template=TEMPLATE), tmp_path_factory.mktemp("s") / "s"
    trainer = Engine(base, share_weights=str(path))
    trainer.prepare()
    with attach(path) as early:
        assert early.stops == set()
        trainer.forward_backward([{"messages": CHAT}])
        trainer.step()
        with early.held():
            assert early.stops == {"[END]"}
    trainer.save(tmp_path / "saved")
    trainer.close()
    assert stop_strings_in(tmp_path / "saved") == ["[END]"]


def test_a_template_that_ends_with_a_token_stores_no_stop_strings(tmp_path, model_folder):
    packtrain.sft(model_folder, tiny.chats(2), tmp_path, max_steps=1)
    assert stop_strings_in(tmp_path) is None


def test_the_fallback_loads_generates_and_saves_with_stop_strings(tmp_path):
    engine = Engine(with_stop_strings(tmp_path / "base", ["[END]"], "gpt2"))
    (completion,) = Sampler(engine).generate([CHAT[:1]], max_new_tokens=4, temperature=0)
    assert len(completion.token_ids) == 4
    engine.save(tmp_path / "saved")
    assert stop_strings_in(tmp_path / "saved") == ["[END]"]


@pytest.mark.parametrize("stated", [3, [""], ["[END]", None], {"a": "b"}])
def test_stop_strings_that_are_no_texts_are_refused(tmp_path, stated):
    with pytest.raises(UsageError, match=r"generation_config\.json .* sets stop_strings"):
        Engine(with_stop_strings(tmp_path, stated))
