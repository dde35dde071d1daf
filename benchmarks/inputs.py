"""Writes the files that some contenders load: a model with random weights, preference pairs and prompts."""

import json
import random
from pathlib import Path

import transformers
from setting import JOB, PAIRS_IN_A_STEP, WORKLOAD, peers_model
from turns import send

ROLES = {"human": "user", "gpt": "assistant", "system": "system"}
QWEN3_VOCABULARY = 151_936
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32}  # where it differs from 0.6B
QWEN3_4B |= {"num_hidden_layers": 36, "layer_types": None}


def file_pairs(path, tokenizer):
    """Those of a ShareGPT file that have at most 2,048 tokens, each after its length."""

    def messages(*some):
        return [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in some]

    for row in json.loads(path.read_text(encoding="utf-8")):
        prompt, sides = messages(*row["conversations"]), {side: messages(row[side]) for side in ("chosen", "rejected")}
        length = max(len(tokenizer.apply_chat_template(prompt + side)["input_ids"]) for side in sides.values())
        if length <= 2048:
            yield length, {"prompt": prompt, **sides}


def long_prompt_pairs(tokenizer):
    """Prompts of 2,000 tokens and answers of 100."""
    words = sorted(f" {token[1:]}" for token in tokenizer.get_vocab() if token[0] == "Ġ" and token[1:].isascii())
    words, chance = [word for word in words if word[1:].isalpha()], random.Random(0)
    lengths = (
        {"prompt": 20, "chosen": 4, "rejected": 4} if JOB["tiny"] else {"prompt": 2000, "chosen": 99, "rejected": 99}
    )
    for _ in range(64):
        pair = {name: "".join(chance.choices(words, k=length)) for name, length in lengths.items()}
        yield lengths["prompt"] + lengths["chosen"] + 1, pair


def write_pairs(path, tokenizer):
    """Whole steps of them, longest first. Trainers shuffle, but TRL's reference pass pads least in this order."""
    source = JOB["pairs"]
    pairs = list(long_prompt_pairs(tokenizer) if source == "generated" else file_pairs(Path(source), tokenizer))
    pairs = sorted(pairs[: len(pairs) // PAIRS_IN_A_STEP * PAIRS_IN_A_STEP], key=lambda each: -each[0])
    lengths, rows = zip(*(pairs[-PAIRS_IN_A_STEP:] if JOB["tiny"] else pairs), strict=True)
    path.write_text(json.dumps({"rows": rows, "lengths": lengths}))


def main():
    folder, tokenizer = Path(JOB["inputs"]), transformers.AutoTokenizer.from_pretrained(JOB["tokenizer"])
    tokenizer.save_pretrained(folder / "model")
    config = WORKLOAD.config()
    if JOB["pairs"] or JOB["prompts"]:
        config.vocab_size = len(tokenizer) if JOB["tiny"] else max(QWEN3_VOCABULARY, len(tokenizer))
    if JOB["prompts"]:
        questions = (json.loads(line)["question"] for line in Path(JOB["prompts"]).read_text("utf-8").splitlines())
        rows = [{"prompt": [{"role": "user", "content": each}]} for each in questions]
        (folder / "prompts.json").write_text(json.dumps(rows[:88]))
    if JOB["pairs"]:
        write_pairs(folder / "pairs.json", tokenizer)
    peers_model(config).save_pretrained(folder / "model")
    if JOB["has_teacher"]:
        config = transformers.Qwen3Config(**config.to_dict() | ({} if JOB["tiny"] else QWEN3_4B))
        peers_model(config).save_pretrained(folder / "teacher")
        tokenizer.save_pretrained(folder / "teacher")
    send({})


if __name__ == "__main__":
    main()
