"""Sorts every causal model type of transformers by how packtrain trains it: python -m tests.survey [TYPE ...]

Each is built small, with peaked logits, and a step's loss and gradients are compared with a plain loop's in fp32.
What packtrain saves must load in transformers again.
"""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from packtrain import Engine, UsageError
from packtrain.models.decoder import Decoder
from tests.support import oracle, shrinking, tiny

NATIVE, PACKED, ALONE, REFUSED = "native", "exact", "exact without packing", "refused"
NOT_BUILT, WRONG = "not built", "WRONG"


def examples():
    return [*tiny.documents([3, 2 * shrinking.WINDOW + 5]), tiny.tree(shrinking.WINDOW - 3, [2, 9])]


def classify(model_type, folder):
    """The verdict, and its reason."""
    try:
        reference = oracle.load(shrinking.save_model(folder, model_type))
        expected = oracle.loss_and_gradients(reference, examples())
    except Exception as error:
        return NOT_BUILT, f"{type(error).__name__}: {error}"
    try:
        engine = Engine(folder, dtype="float32", max_length=128, gradient_checkpointing=True)
        actual = oracle.engine_loss_and_gradients(engine, examples())
    except UsageError as error:
        return REFUSED, str(error).replace(str(folder), "it")
    try:
        oracle.assert_same_step(actual, expected)
        engine.save(saved := Path(folder, "saved"))
        torch.testing.assert_close(oracle.load(saved).state_dict(), reference.state_dict(), rtol=0, atol=0)
    except Exception as error:
        return WRONG, str(error)
    if isinstance(engine.model, Decoder):
        return NATIVE, ""
    return PACKED if engine.model.route.packs else ALONE, "; ".join(engine.model.route.reasons)


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verdicts = Counter()
    for model_type in model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            verdict, reason = classify(model_type, folder)
        verdicts[verdict] += 1
        print(f"{model_type:<28}{verdict:<23}{' '.join(reason.split())[:170]}", flush=True)
    print(dict(verdicts))
    return verdicts[WRONG] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
