import re

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests import survey
from tests.support.real import ROOT

pytestmark = pytest.mark.slow

# What CI surveys: types with each verdict, among them mixtures of experts, recurrent layers and parts of larger models.
SAMPLE = {
    *("gemma3_text", "phi3", "smollm3"),
    *("bert", "cohere2", "deepseek_v3", "gemma3", "gemma4_text", "gpt_oss", "olmo2", "olmoe", "opt", "whisper"),
    *("bamba", "bart", "bloom", "falcon", "lfm2", "llama4_text", "mamba2", "qwen3_5_text", "roberta", "rwkv"),
    *("cpmant", "megatron-bert", "xlnet"),
    "reformer",
}
CASES = [
    pytest.param(name, marks=() if name in SAMPLE else pytest.mark.full) for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
]


def documented():
    rows = re.findall(r"^\| ([A-Za-z ]+) \(\d+\) \| (.*) \|$", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    return {name: verdict.lower() for verdict, names in rows for name in names.split(", ")}


def test_the_docs_list_every_model_type_and_the_sample_has_every_verdict():
    verdicts = documented()
    assert verdicts.keys() >= MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() >= SAMPLE
    assert {verdicts[name] for name in SAMPLE} == set(verdicts.values())


@pytest.mark.parametrize("model_type", CASES)
def test_every_model_type_trains_as_the_docs_say(tmp_path, model_type):
    verdict, reason = survey.classify(model_type, tmp_path)
    assert verdict == documented()[model_type], reason
