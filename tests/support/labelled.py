"""Labelled rows, and a plain transformers loop over them."""

import numpy as np
import torch

from tests.support import tiny

COLOURS = ["blue", "green", "red"]


def rows(count, problem="single", inputs="text", seed=0):
    generator = np.random.default_rng(seed)

    def text():
        return " ".join(generator.choice(tiny.WORDS, generator.integers(1, 14)))

    def row(index):
        label = {
            "single": COLOURS[index % 3],
            "multi": [name for name in COLOURS if generator.random() < 0.5],
            "regression": round(generator.normal(), 2),
        }[problem]
        if inputs == "chat":
            return {"messages": [{"role": role, "content": text()} for role in ("user", "assistant")], "label": label}
        return {"text": text(), **({"text_pair": text()} if inputs == "pair" else {}), "label": label}

    return list(map(row, range(count)))


def outputs_of(model, tokenizer, row, **settings):
    """The model's own loss and logits for one row."""
    if "messages" in row:
        inputs = tokenizer.apply_chat_template(row["messages"], return_tensors="pt")
    else:
        inputs = tokenizer(row["text"], row.get("text_pair"), return_tensors="pt", **settings)
    label = row["label"]
    if isinstance(label, str):
        return model(**inputs, labels=torch.tensor([model.config.label2id[label]]))
    values = [[float(name in label) for name in model.config.id2label.values()]] if isinstance(label, list) else [label]
    return model(**inputs, labels=torch.tensor(values))
