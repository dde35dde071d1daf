"""What a graph's two passes compute, with a stand-in for CUDA that runs them on replay. `tests/gpu` has real ones."""

import numpy as np
import peft
import pytest
import transformers

from packtrain import Engine, Example, dpo, sft
from packtrain.layers import cuda_graphs
from packtrain.models.encoder.config import CAPTURABLE
from tests.support import encoders, oracle, tiny, vision
from tests.support.recordings import record_graphs
from tests.support.routes import ON_GPU
from tests.support.runs import metrics_of

pytestmark = pytest.mark.skipif(ON_GPU, reason="tests/gpu runs real graphs")


@pytest.fixture(autouse=True)
def _recordings(monkeypatch):
    record_graphs(monkeypatch)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recompute": "blocks"},
        {"lora_r": 4},
        {"lora_r": 4, "lora_modules_to_save": ["embed_tokens_per_layer"], "recompute": "blocks"},
        {"lora_r": 4, "lora_target_modules": ["layers.4.mlp.up_proj"]},
    ],
    ids=str,
)
def test_replays_give_the_gradients_of_a_model_with_an_entry_and_sides(tmp_path, options):
    folder = tiny.save_model(tmp_path, "gemma4_text")
    graphed, eager = (Engine(folder, dtype="float32", learning_rate=0.01, **options) for _ in range(2))
    graphed.prepare()
    graphed.model.graphs = cuda_graphs.Graphs(graphed.model.stages)
    for engine in (graphed, eager):
        engine.forward_backward([tiny.tree(9, [4, 11])])
        engine.gradients.clear()
        engine.step(learning_rate=0)
    for seed in (1, 2):
        for engine in (graphed, eager):
            engine.forward_backward([tiny.tree(9, [4, 11], seed=seed)])
        assert oracle.error(graphed.gradients.flat, eager.gradients.flat) < 1e-6
        assert graphed.step() == pytest.approx(eager.step())
    assert len(graphed.model.graphs) == 1


@pytest.mark.parametrize("options", [{"lora_r": 4}, {"vision_tower": "full", "recompute": "blocks"}], ids=str)
def test_replays_take_other_images_and_give_the_tower_its_gradient(tmp_path, options):
    folder = vision.save_model(tmp_path, "qwen3_vl")
    graphed, eager = (Engine(folder, dtype="float32", learning_rate=0.01, **options) for _ in range(2))
    graphed.prepare()
    graphed.model.graphs = cuda_graphs.Graphs(graphed.model.stages)
    for parts in ([("image", 0), ("text", 0, 9)], [("text", 1, 3), ("image", 3), ("text", 2, 6)], [("text", 3, 17)]):
        examples = [Example.of(vision.sequence("qwen3_vl", *parts))]
        for engine in (graphed, eager):
            engine.anticipate(packed := engine.pack(examples))
            engine.forward_backward(examples)
            engine.gradients.clear()  # of what recording added
            engine.step(learning_rate=0)
            engine.forward_backward(packed)
        assert oracle.error(graphed.gradients.flat, eager.gradients.flat) < 1e-6
        assert graphed.step() == pytest.approx(eager.step())
    assert len(graphed.model.graphs) == 2  # with DeepStack's features, and without


@pytest.mark.parametrize(
    ("family", "options"),
    [*((each, {}) for each in CAPTURABLE), ("bert", {"lora_r": 4, "lora_dropout": 0.3, "recompute": "blocks"})],
    ids=str,
)
def test_an_encoders_padded_replays_equal_its_launches(tmp_path, family, options):
    check_replays(encoders.save_classifier(tmp_path, family), **options)


def check_replays(folder, **options):
    """The lengths stay, since the reference attention reads them on the host."""
    graphed, eager = (Engine(folder, dtype="float32", learning_rate=0.01, **options) for _ in range(2))
    graphed.prepare()
    graphed.model.replay(graphed.model.stages)
    for engine in (graphed, eager):
        engine.forward_backward(encoders.texts([9, 2, 30], seed=0), encoders.SQUARES)
        engine.gradients.clear()
        engine.step(learning_rate=0)
    for seed in (1, 2):
        for engine in (graphed, eager):
            engine.forward_backward(encoders.texts([9, 2, 30], seed), encoders.SQUARES)
        assert oracle.error(graphed.gradients.flat, eager.gradients.flat) < 1e-4
        assert graphed.step() == pytest.approx(eager.step(), rel=1e-4)
    assert len(graphed.model.graphs) == 1


def test_a_stored_adapters_dropout_on_the_pooler_changes_from_replay_to_replay(tmp_path):
    base = encoders.save_classifier(tmp_path / "base", "bert")
    config = peft.LoraConfig(
        task_type="SEQ_CLS", target_modules=["query", "dense"], lora_dropout=0.3, init_lora_weights=False
    )
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    peft.get_peft_model(stock, config).save_pretrained(tmp_path / "adapter")
    check_replays(tmp_path / "adapter")


@pytest.mark.parametrize(("hidden_size", "has_graphs"), [(32, True), (104, False)])
def test_an_encoder_has_graphs_only_if_its_heads_have_a_kernel(tmp_path, hidden_size, has_graphs):
    folder = encoders.save_classifier(tmp_path, "bert", hidden_size=hidden_size)
    assert Engine(folder).model.capabilities.cuda_graphs == has_graphs


@pytest.mark.parametrize("method", [sft, dpo])
def test_a_run_sizes_the_pool_after_its_first_step_and_learns_the_same(model_folder, tmp_path, monkeypatch, method):
    """Each step has a row of its own length, and so a shape of its own."""
    texts = [" ".join(["a"] * length) for length in range(1, 9)]
    rows = [{"prompt": each, "chosen": "b", "rejected": "c"} if method is dpo else {"text": each} for each in texts]
    options = {"batch_size": 1, "num_train_epochs": 2, "learning_rate": 1e-2, "seed": 3}
    method(model_folder, rows, tmp_path / "eager", **options)

    sizes, prepare = [], Engine.prepare

    class Watched(cuda_graphs.Graphs):
        def _start_again(self, largest):
            sizes.append(largest[True].tokens)
            super()._start_again(largest)

        def _capture(self, call):
            before, captured = self.gradients.clone(), super()._capture(call)
            self.gradients.copy_(before)  # a real capture computes nothing
            return captured

    def with_graphs(engine):
        prepare(engine)
        if engine.model.graphs is None:
            engine.model.graphs = Watched(engine.model.stages)
            engine.model.graphs.gradients = engine.gradients.flat

    monkeypatch.setattr(Engine, "prepare", with_graphs)
    method(model_folder, rows, tmp_path / "graphed", **options)
    found, expected = (metrics_of(tmp_path / name) for name in ("graphed", "eager"))
    tokens = np.diff([0, *(each["num_tokens"] for each in expected)])
    assert len(set(np.maximum.accumulate(tokens))) > 2
    assert sizes == [tokens[0], max(tokens)]
    assert [each["loss"] for each in found] == pytest.approx([each["loss"] for each in expected], rel=1e-5)
