"""Tiny classifiers, and their logits in plain transformers."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support import tiny


def save_classifier(folder, family="llama", labels=1, *, tokenizer=None, **overrides):
    torch.manual_seed(0)
    config = tiny.config(family, **overrides)
    config.num_labels = labels
    tiny.randomised(AutoModelForSequenceClassification.from_config(config)).save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return folder


def load(folder, **settings):
    """Refuses a model of which transformers has to make up a part, or leave one out."""
    model, report = AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **settings
    )
    assert not any(report.values()), report
    return model, AutoTokenizer.from_pretrained(folder)


def chat_pairs(count):
    """With the prompt inside both sides. The chosen answer begins with "red"."""
    return [
        {
            "chosen": [*row["messages"][:-1], {"role": "assistant", "content": f"red {row['messages'][0]['content']}"}],
            "rejected": row["messages"],
        }
        for row in tiny.chats(count)
    ]


def ids_of(tokenizer, side):
    return tokenizer.encode(side) if isinstance(side, str) else tokenizer.apply_chat_template(side)["input_ids"]


def logits(model, tokenizer, sides):
    """[sides, labels], from one text or chat at a time."""
    return torch.cat([model(input_ids=torch.tensor([ids_of(tokenizer, side)])).logits for side in sides])
