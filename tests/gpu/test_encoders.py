"""Encoders in bf16 on the flash kernel."""

import pytest
import torch
import transformers

import packtrain
from packtrain.data.packing import Tree, collate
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


def texts():
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randint(tiny.VOCABULARY, (length,), generator=generator) for length in (150, 2, 7, 64, 33, 129, 5, 90)
    ]
