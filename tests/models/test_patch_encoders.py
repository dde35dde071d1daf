import copy
import pickle

import pytest
import torch
import transformers

import packtrain
from tests.support import encoders

TEXTS = [("the red boat sails past a quiet harbour at dawn", "a boat"), ("red", "dawn"), ("a [PAD] boat", "the red")]


def batch(family, **settings):
    tokenizer = encoders.tokenizer(has_types=family in ("bert", "electra", "albert"))
    return tokenizer(TEXTS, padding=True, return_tensors="pt", **settings)


def rows_embedded(model, **inputs):
    """The model's outputs, and how many tokens it computed."""
    counts = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel())):
        return model(**inputs), counts[0]


@pytest.mark.parametrize(
    ("family", "auto"),
    [
        ("bert", "AutoModel"),
        ("bert", "AutoModelForSequenceClassification"),
        ("distilbert", "AutoModelForMaskedLM"),
        ("roberta", "AutoModelForTokenClassification"),
        ("xlm-roberta", "AutoModel"),
        ("electra", "AutoModelForSequenceClassification"),
        ("albert", "AutoModel"),
        ("modernbert", "AutoModel"),
        ("modernbert", "AutoModelForSequenceClassification"),
    ],
)
def test_a_patched_encoder_computes_no_padding_and_gives_the_same_outputs(family, auto):
    stock, inputs = encoders.model(family, getattr(transformers, auto)), batch(family)
    is_real = inputs["attention_mask"].bool()
    with torch.inference_mode():
        expected = stock(**inputs)
    patched = packtrain.patch(copy.deepcopy(stock))
    with torch.inference_mode():
        outputs, computed = rows_embedded(patched, **inputs)
    assert computed == is_real.sum() < is_real.numel()
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        real = is_real if values.ndim == 3 else slice(None)
        torch.testing.assert_close(outputs[name][real], values[real], atol=1e-5, rtol=1e-5)


def test_other_calls_run_as_they_did():
    stock = encoders.model("bert", transformers.AutoModel)
    patched = pickle.loads(pickle.dumps(packtrain.patch(packtrain.patch(copy.deepcopy(stock)))))
    plain = batch("bert")
    assert rows_embedded(patched, **plain)[1] == plain["attention_mask"].sum()
    for inputs in (batch("bert", padding_side="left"), {**plain, "output_hidden_states": True}):
        torch.testing.assert_close(dict(patched(**inputs)), dict(stock(**inputs)), atol=0, rtol=0)
    assert rows_embedded(patched.train(), **plain)[1] == plain["input_ids"].numel()  # with its dropout


def test_an_encoder_that_cannot_pack_is_left_as_it_is(caplog):
    model = packtrain.patch(encoders.model("deberta-v2", transformers.AutoModel))
    assert "forward" not in vars(model)
    assert "gains nothing from the patch: its texts are not packed, since it has attention of its own" in caplog.text
