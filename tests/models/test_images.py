"""Models on images, against plain transformers with one sequence at a time."""

from functools import cache

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from packtrain import Engine, Example
from packtrain.cli.main import main
from packtrain.engine.adapter_switch import AdapterSwitch
from packtrain.errors import UsageError
from packtrain.models.decoder import Decoder
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.vision import features
from packtrain.ops import backend
from tests.support import offloading, oracle, tiny, vision
from tests.support.published import tensors_in
from tests.support.routes import ON_GPU, Route


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return cache(lambda name: vision.save_model(tmp_path_factory.mktemp(name), name))


def engine_of(folder, **options):
    return Engine(folder, **{"dtype": "float32", "max_length": 512, "learning_rate": 0.01} | options)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in vision.CASES),
        *((name, {"vision_tower": "full"}) for name in vision.CASES if name != "gemma4_causal"),
        ("qwen3_vl", {"vision_tower": "full", "recompute": "blocks"}),
        ("qwen3_vl", {"vision_tower": "full", "recompute": "offload"}),
        ("gemma3", {"recompute": "offload", "micro_batch_tokens": 30}),
        ("qwen3_5", {"recompute": "blocks", "micro_batch_tokens": 20}),
        ("smolvlm", {"vision_tower": "full", "recompute": "blocks"}),
    ],
)
def test_a_packed_step_equals_that_of_transformers(base_of, name, options):
    engine, model, examples = engine_of(base_of(name), **options), vision.load(base_of(name)), vision.examples(name)
    if "vision_tower" not in options:
        vision.freeze_tower(model)
    with offloading.small_tiles(7):
        actual = oracle.engine_loss_and_gradients(engine, examples)
    oracle.assert_same_step(actual, vision.loss_and_gradients(model, examples))
    assert isinstance(engine.model, Decoder) == (name != "smolvlm" and "fallback" not in name)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "smolvlm"])
def test_rows_that_differ_only_in_their_image_share_nothing_after_it(base_of, name):
    one, other = (vision.sequence(name, ("text", 0, 5), ("image", seed), ("text", 1, 6)) for seed in (0, 3))
    assert (one.tokens == other.tokens).all()
    both = Example.of(one, other)
    assert both.segments[1].start == 5
    (actual,) = engine_of(base_of(name)).logprobs([both])
    assert_close(actual, vision.logprobs(vision.load(base_of(name)), [both]))
    first, second = actual.chunk(2)
    assert torch.equal(first[:4], second[:4])
    assert ((first - second)[4:].abs() > 1e-4).all()


@pytest.mark.parametrize(("name", "tower"), [("qwen3_5", "frozen"), ("qwen3_5", "full"), ("smolvlm", "frozen")])
def test_each_image_is_encoded_once_for_its_group(base_of, monkeypatch, name, tower):
    """A frozen tower's also where the groups are cut over micro-batches, and nothing is kept beyond its use."""
    monkeypatch.setattr(features, "KEPT_BYTES", 0)
    engine = engine_of(base_of(name), vision_tower=tower, micro_batch_tokens=24 if tower == "frozen" else 2048)
    engine.logprobs([Example.of(vision.sequence(name, ("image", 9), ("text", 0, 2)))])  # the fallback's check
    reads = []
    groups = [
        Example.of(
            *(vision.sequence(name, ("image", seed), ("text", n, 12 - n), reads=reads) for n in range(4)),
        )
        for seed in (0, 3, 6)
    ]
    engine.forward_backward(groups)
    assert sorted(reads) == [0, 3, 6]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_5", {}),
        ("qwen3_vl", {"vision_tower": "full"}),
        ("gemma4", {"vision_tower": "full"}),
        ("smolvlm", {}),
        ("smolvlm", {"vision_tower": "full"}),
        ("qwen3_5", {"lora_r": 4}),
        ("qwen3_5", {"lora_r": 4, "vision_tower": "full"}),
        ("qwen3_vl", {"lora_r": 4, "vision_tower": "lora", "lora_target_modules": ["q_proj"]}),
        ("gemma3", {"lora_r": 4, "vision_tower": "lora"}),
        ("gemma4", {"lora_r": 4, "vision_tower": "lora"}),
        ("gemma4", {"lora_r": 4, "vision_tower": "full"}),
        ("smolvlm", {"lora_r": 4, "vision_tower": "lora"}),
    ],
)
def test_the_saved_result_gives_the_same_logprobs(base_of, tmp_path, name, options):
    base, saved, examples = base_of(name), tmp_path / "saved", vision.examples(name)[1:3]
    engine = engine_of(base, **options)
    for _ in range(2):
        engine.forward_backward(examples)
        engine.step()
    engine.save(saved)
    trained = torch.cat(engine.logprobs(examples))
    assert_close(torch.cat(engine_of(saved, **options).logprobs(examples)), trained)
    if "lora_r" in options:
        assert_close(vision.logprobs(peft.PeftModel.from_pretrained(vision.load(base), saved), examples), trained)
        assert main(["export", str(saved), "--output-dir", str(tmp_path / "merged")]) == 0
        saved = tmp_path / "merged"
    assert_close(vision.logprobs(vision.load(saved), examples), trained)
    before, after = tensors_in(base), tensors_in(saved)
    assert before.keys() == after.keys()
    in_tower = [key for key in before if "vis" in key]
    assert any(not torch.equal(before[key], after[key]) for key in in_tower) == ("vision_tower" in options)


@pytest.mark.parametrize("name", ["qwen3_vl", "smolvlm"])
def test_lora_on_the_tower_has_pefts_gradient_and_can_be_turned_off(base_of, tmp_path, name):
    engine, examples = engine_of(base_of(name), lora_r=4, vision_tower="lora"), vision.examples(name)
    engine.forward_backward(examples)
    engine.step()
    engine.save(tmp_path)
    model = peft.PeftModel.from_pretrained(vision.load(base_of(name)), tmp_path, is_trainable=True)
    loss, gradients = vision.loss_and_gradients(model, examples)
    renamed = {key.removeprefix("base_model.model.").replace(".default", ""): each for key, each in gradients.items()}
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, examples), (loss, renamed))
    with AdapterSwitch(engine).off():
        assert_close(torch.cat(engine.logprobs(examples)), vision.logprobs(vision.load(base_of(name)), examples))


def test_text_alone_loads_no_tower(base_of):
    engine = engine_of(base_of("qwen3_vl"))
    engine.forward_backward(tiny.documents([9]))
    assert "tower" not in vars(engine.model.vision)


def test_what_cannot_work_is_refused(base_of, tmp_path):
    text_only = tiny.save_model(tmp_path / "llama", "llama")
    with pytest.raises(UsageError, match="cannot read images"):
        engine_of(text_only).logprobs(vision.examples("gemma3"))
    with pytest.raises(UsageError, match="reads no images"):
        engine_of(text_only, vision_tower="full")
    with pytest.raises(UsageError, match="LoRA, which is off"):
        engine_of(base_of("gemma3"), vision_tower="lora")
    engine_of(base_of("gemma3"), lora_r=4).save(tmp_path / "adapter")
    with pytest.raises(UsageError, match="was not made with"):
        engine_of(tmp_path / "adapter", vision_tower="lora")
    one_short = vision.sequence("gemma3", ("image", 0), ("text", 0, 3))
    one_short.tokens[0] += 1
    with pytest.raises(UsageError, match="this model's own processor"):
        engine_of(base_of("gemma3")).logprobs([Example.of(one_short)])


def test_a_tower_that_is_trained_is_not_shared(base_of):
    with pytest.raises(UsageError, match="cannot share a vision tower that is trained"):
        engine_of(base_of("qwen3_vl"), vision_tower="full", share_weights="tower")


def test_a_tower_in_four_bits_is_refused_only_for_images(tmp_path):
    tensors = tensors_in(vision.save_model(tmp_path, "qwen3_vl"))
    key = next(key for key in tensors if key.endswith("blocks.0.attn.qkv.weight"))
    tensors[key] = torch.zeros(tensors[key].numel() // 2, 1, dtype=torch.uint8)  # as bitsandbytes packs it
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    engine = engine_of(tmp_path)
    engine.forward_backward(tiny.documents([9]))
    with pytest.raises(UsageError, match="has its vision tower in 4 bits"):
        engine.logprobs(vision.examples("qwen3_vl"))


def test_no_deprecated_setting_of_smolvlm_is_read(base_of, monkeypatch):
    base, reads = base_of("smolvlm"), []
    monkeypatch.setattr(transformers.Idefics3Config, "pad_token_id", property(reads.append), raising=False)
    Pretrained.open(str(base))._generation_settings()
    assert not reads


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the kernels in bf16")
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_the_kernels_give_the_same_step(base_of, monkeypatch, name):
    """Qwen's tower runs on them too, and Gemma's images on tree attention."""
    examples = [Example.of(vision.sequence(name, ("text", 0, 2), ("image", 0), ("text", 1, 3)))]
    expected = vision.loss_and_gradients(vision.load(base_of(name)), examples)
    Route("hopper").select(monkeypatch)
    monkeypatch.setattr(backend, "uses_hopper_kernels", lambda _: True)
    engine = engine_of(base_of(name), vision_tower="full")
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, examples), expected)


@pytest.mark.full
def test_real_smolvlm_has_the_step_of_transformers_with_its_own_processor():
    name, pictures = "HuggingFaceTB/SmolVLM-256M-Instruct", [vision.picture(0, (16, 8)), vision.picture(1, (12, 20))]
    processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    processor.image_processor.do_image_splitting, processor.image_processor.size.longest_edge = False, 512
    model, rows, total, count = vision.freeze_tower(vision.load(name)), [], 0, 0
    for number in range(3):
        parts = [*[{"type": "image"}] * number, {"type": "text", "text": "What is here?"}]
        answer = [{"type": "text", "text": f"I see {number} noisy squares."}]
        messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]
        rows.append({"messages": messages, "images": pictures[:number]})
    engine = engine_of(name, max_image_tokens=64)
    examples = engine.pack(rows).examples
    for row, example in zip(rows, examples, strict=True):
        text, images = processor.apply_chat_template(row["messages"]), row["images"] or None
        inputs = processor(text=text, images=images, return_tensors="pt").to(model.device)
        (tokens, weights), ids = example.sequences[0], inputs["input_ids"][0]
        assert tokens.tolist() == ids[: len(tokens)].tolist()
        scored = torch.tensor(weights).nonzero()[:, 0]
        logits = model(**inputs, use_cache=False).logits[0, scored - 1]
        total += torch.nn.functional.cross_entropy(logits.double(), ids[scored], reduction="sum")
        count += len(scored)
    (total / count).backward()
    gradients = {key: each.grad for key, each in model.named_parameters() if each.requires_grad}
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, examples), (total.item() / count, gradients))
    assert engine.model.route.packs
