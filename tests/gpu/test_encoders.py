"""Encoders in bf16 on the flash kernel."""

import pytest
import torch
import transformers

import packtrain
from packtrain.data.packing import Tree, collate
from packtrain.models.encoder.config import CAPTURABLE
from packtrain.models.hf.pretrained import Pretrained
from tests.support import classifiers, encoders, oracle, tiny

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 128, "vocab_size": tiny.VOCABULARY, "max_position_embeddings": 200}


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
def test_packed_texts_are_as_accurate_as_eager_bf16_and_the_host_never_waits(tmp_path, caplog, family):
    folder = encoders.save_model(
        tmp_path, family, transformers.AutoModelForSequenceClassification, num_labels=9, **SIZES
    )
    model = packtrain.Engine(Pretrained.open(str(folder)), dtype="bfloat16").model
    assert "not packed" not in caplog.text
    examples = [packtrain.Example.of((t, [0] * (len(t) - 1) + [1])) for t in texts()]
    batch = collate([Tree(each, index) for index, each in enumerate(examples)], shift=0).to(model.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = model(batch).logprobs
        logits.square().sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    def results(hf_model, logits):
        return logits, torch.cat([each.grad.flatten() for each in hf_model.parameters()])

    def plain(dtype):
        stock = classifiers.load(folder)[0].to("cuda", dtype)
        logits = torch.cat([stock(input_ids=each[None].cuda()).logits for each in texts()])
        logits.double().square().sum().backward()
        return results(stock, logits)

    ours = results(model.hf_model, logits)
    for actual, eager, exact in zip(ours, plain(torch.bfloat16), plain(torch.float64), strict=True):
        assert oracle.error(actual, exact) <= 2 * oracle.error(eager, exact)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((each, {}) for each in CAPTURABLE),
        ("bert", {"lora_r": 4, "lora_dropout": 0.3, "recompute": "blocks"}),
        ("bert", {"lora_r": 4, "load_in_4bit": True}),
    ],
    ids=str,
)
def test_graphs_equal_launches_as_the_texts_change(tmp_path, family, options):
    folder = encoders.save_classifier(tmp_path, family, intermediate_size=256, **SIZES)
    graphed, eager = (packtrain.Engine(folder, **options) for _ in range(2))
    eager.model.graphs = None  # which keeps the padding, and so cuBLAS's choice of kernels
    for seed, lengths in enumerate([[100, 90], [2], [3] * 70, [150, 2, 177], [40, 120]]):
        examples = encoders.texts(lengths, seed)
        for engine in (graphed, eager):
            engine.forward_backward(examples, encoders.SQUARES)
        assert oracle.error(graphed.gradients.flat, eager.gradients.flat) < 0.01  # flash attention adds with atomics
        assert graphed.step(learning_rate=0) == pytest.approx(eager.step(learning_rate=0), rel=0.01)
        assert oracle.error(*(torch.cat(each.logprobs(examples)) for each in (graphed, eager))) < 1e-5
    assert len(graphed.model.graphs) > 1


def test_heads_that_have_no_kernel_train_without_graphs(tmp_path):
    engine = packtrain.Engine(encoders.save_classifier(tmp_path, "bert", hidden_size=104))
    engine.forward_backward(encoders.texts([9, 30], seed=0), encoders.SQUARES)
    assert "skipped" not in engine.step()
    assert engine.model.graphs is None


def texts():
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randint(tiny.VOCABULARY, (length,), generator=generator) for length in (150, 2, 7, 64, 33, 129, 5, 90)
    ]
