"""From a file with images to a result, against a plain loop on the same rows with transformers' own processor."""

import json
import math

import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import save_file

import packtrain
from packtrain.cli.main import main
from packtrain.models.hf.pretrained import Pretrained
from tests.support import seeing, tiny, vision
from tests.support.published import tensors_in
from tests.support.runs import metrics_of

FAMILIES = ["qwen3_5", "qwen3_vl", "gemma3", "gemma4", "smolvlm"]
SIZES = {"a.png": (20, 12), "b.png": (20, 12), "c.png": (12, 28)}
ROWS = [[], ["a.png"], ["b.png"], ["c.png", "a.png"]]
QUESTION, CHOSEN, REJECTED = "Which boat?", "The red one.", "None."
STEPS = {"dtype": "float32", "batch_size": 4, "max_steps": 1, "learning_rate": 1e-3, "warmup_steps": 0}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    folder = seeing.save_model(tmp_path_factory.mktemp(request.param), request.param)
    assert (Pretrained.open(str(folder)).why_fallback is None) == (request.param != "smolvlm")
    return folder


@pytest.fixture
def folder(tmp_path):
    for seed, (name, size) in enumerate(SIZES.items()):
        seeing.picture(seed, size).save(tmp_path / name)
    return tmp_path


class PlainLoop:
    def __init__(self, model, folder):
        self.processor, self.folder = seeing.processor_of(model), folder
        self.model = vision.freeze_tower(vision.load(model))

    def logprobs(self, names, answer):
        """Of the answer's tokens, and of the one that ends its turn."""
        tokenizer = self.processor.tokenizer
        parts = [*[{"type": "image"}] * len(names), {"type": "text", "text": QUESTION}]
        chat = [
            {"role": "user", "content": parts},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
        text = tokenizer.apply_chat_template(chat, tokenize=False).rstrip()
        images = [[Image.open(self.folder / name) for name in names]] if names else None
        inputs = self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
        prompt = tokenizer.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
        assert text.startswith(prompt)
        count = len(tokenizer.encode(text)) - len(tokenizer.encode(prompt))
        logits = self.model(**inputs, use_cache=False).logits[0, -count - 1 : -1]
        return logits.double().log_softmax(1).gather(1, inputs["input_ids"][0, -count:, None])[:, 0]

    def metrics(self, loss):
        loss.backward()
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        return {"loss": loss.item(), "grad_norm": torch.nn.utils.get_total_norm(gradients).item()}


def first_step(run):
    step = next(each for each in metrics_of(run) if "loss" in each)
    return {name: step[name] for name in ("loss", "grad_norm")}


def test_sft_and_the_scores_of_its_result(model, folder, capsys):
    rows = [{"images": names, "question": QUESTION, "answer": CHOSEN} for names in ROWS]
    data = tiny.write_jsonl(folder / "rows.jsonl", rows)
    packtrain.sft(model, data, folder / "run", **STEPS)
    plain = PlainLoop(model, folder)
    expected = plain.metrics(-torch.cat([plain.logprobs(names, CHOSEN) for names in ROWS]).mean())
    assert first_step(folder / "run") == pytest.approx(expected, rel=1e-4)

    capsys.readouterr()
    assert main(["score", f"--model={folder / 'run'}", f"--data={data}", "--dtype=float32"]) == 0
    scores = [json.loads(line)["logprob"] for line in capsys.readouterr().out.splitlines()]
    trained = PlainLoop(folder / "run", folder)
    assert scores == pytest.approx([trained.logprobs(names, CHOSEN).sum().item() for names in ROWS], abs=1e-3)


def test_dpo_on_sides_with_the_same_images_and_with_their_own(model, folder):
    pairs = [
        ([], [], REJECTED),
        (["c.png", "a.png"], ["c.png", "a.png"], REJECTED),
        (["a.png"], ["c.png"], REJECTED),
        (["a.png"], ["b.png"], CHOSEN),  # the sides differ only in their pixels
    ]
    rows = [
        {"images": names, "question": QUESTION, "chosen": CHOSEN, "rejected": answer}
        | ({"rejected_images": others} if others != names else {})
        for names, others, answer in pairs
    ]
    packtrain.dpo(model, tiny.write_jsonl(folder / "pairs.jsonl", rows), folder / "run", beta=0.1, **STEPS)
    plain = PlainLoop(model, folder)
    margins = torch.stack(
        [plain.logprobs(names, CHOSEN).sum() - plain.logprobs(others, answer).sum() for names, others, answer in pairs]
    )
    expected = plain.metrics(-torch.nn.functional.logsigmoid(0.1 * (margins - margins.detach())).mean())
    assert first_step(folder / "run") == pytest.approx(expected, rel=1e-4)


def test_nothing_cached_outlives_an_image_the_cap_or_the_tower(folder):
    """With a stale reference, the first loss would not be log 2. With stale tokens, the gradient would stay."""
    model, norms = seeing.save_model(folder / "model"), []
    row = {"image": "a.png", "question": QUESTION, "chosen": CHOSEN, "rejected": REJECTED}
    data = tiny.write_jsonl(folder / "pairs.jsonl", [row])

    def train(**options):
        packtrain.dpo(model, data, run := folder / str(len(norms)), **STEPS | {"batch_size": 1} | options)
        assert first_step(run)["loss"] == pytest.approx(math.log(2), abs=1e-5)
        assert first_step(run)["grad_norm"] not in norms
        norms.append(first_step(run)["grad_norm"])

    train()
    train(max_image_tokens=4)
    (upside_down := Image.Exif())[ExifTags.Base.Orientation] = 3
    seeing.picture(0, SIZES["a.png"]).save(folder / "a.png", exif=upside_down)
    train()
    settings = json.loads((path := model / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"image_mean": [0, 0, 0]}))
    train()
    tensors = {key: -each if "visual" in key else each for key, each in tensors_in(model).items()}
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    train()


def test_a_run_whose_only_images_are_evaluated(folder, caplog):
    model, row = seeing.save_model(folder / "model"), {"question": QUESTION, "answer": CHOSEN}
    evaluated = tiny.write_jsonl(folder / "evaluated.jsonl", [row | {"image": "a.png"}])
    last = packtrain.sft(model, [row] * 4, folder / "run", eval_data=evaluated, vision_tower="full", **STEPS)
    expected = -PlainLoop(folder / "run", folder).logprobs(["a.png"], CHOSEN).mean().item()
    assert last["eval_loss"] == pytest.approx(expected, rel=1e-4)
    assert "the vision tower gets no gradient" in caplog.text
