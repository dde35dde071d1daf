import re

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests import survey
from tests.support.real import ROOT

pytestmark = pytest.mark.slow


def documented():
    rows = re.findall(r"^\| ([A-Za-z ]+) \(\d+\) \| (.*) \|$", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    return {name: verdict.lower() for verdict, names in rows for name in names.split(", ")}


@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_model_type_trains_as_the_docs_say(tmp_path, model_type):
    verdict, reason = survey.classify(model_type, tmp_path)
    assert verdict == documented()[model_type], reason
