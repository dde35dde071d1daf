"""Writes Qwen3.5 with its vision tower and random weights, and rows of one JPEG file, a question and two answers."""

import json
import random
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from setting import DEVICE, JOB, PAIRS_IN_A_STEP, WORKLOAD
from turns import send

ROWS, QUESTION, ANSWER = (PAIRS_IN_A_STEP, 3, (3, 5)) if JOB["tiny"] else (64, 12, (80, 120))  # the last two in tokens
SIDES = (2, 4) if JOB["tiny"] else (16, 32)  # of an image, in tokens of 32 x 32 pixels: 256 to 1,024 in all
TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
if JOB["tiny"]:
    TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 4096, "longest_edge": 2**24},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def write_model(folder, tokenizer):
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *TOKENS.values()], special_tokens=True)
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.pad_token or tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    for name, kind in (
        ("preprocessor_config.json", {"image_processor_type": "Qwen2VLImageProcessorFast"}),
        ("video_preprocessor_config.json", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        (folder / name).write_text(json.dumps(PROCESSOR | kind))
    text = WORKLOAD.config()
    text.vocab_size = max(text.vocab_size, len(tokenizer))
    sections = [1, 1, 0] if JOB["tiny"] else [11, 11, 10]
    text.rope_parameters |= {"mrope_interleaved": True, "mrope_section": sections}
    config = transformers.Qwen3_5Config(
        text_config=text.to_dict(),
        vision_config=TOWER | {"patch_size": 16, "num_position_embeddings": 2304, "out_hidden_size": text.hidden_size},
        tie_word_embeddings=True,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in TOKENS.items()},
    )
    torch.manual_seed(0)
    with DEVICE:
        transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def photograph(seed, size):
    """Smooth colours with grain, which a JPEG file holds in about as many bytes as a photograph."""
    generator = np.random.default_rng(seed)
    smooth = Image.fromarray(generator.integers(32, 224, (24, 24, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    return Image.fromarray((np.asarray(smooth) + generator.normal(0, 6, (*size[::-1], 3))).clip(0, 255).astype("uint8"))


def write_rows(folder, tokenizer):
    words = sorted(f" {token[1:]}" for token in tokenizer.get_vocab() if token[0] == "Ġ" and token[1:].isascii())
    words, chance = [word for word in words if word[1:].isalpha()], random.Random(0)

    def text(length):
        return "".join(chance.choices(words, k=length)).strip()

    pairs = []
    for number in range(ROWS):
        size = tuple(32 * chance.randint(*SIDES) for _ in range(2))
        photograph(number, size).save(folder / f"{number}.jpg", quality=90)
        answers = {side: text(chance.randint(*ANSWER)) for side in ("chosen", "rejected")}
        pairs.append({"image": f"{number}.jpg", "question": text(QUESTION), **answers})
    answers = [{"image": each["image"], "question": each["question"], "answer": each["chosen"]} for each in pairs]
    for method, rows in (("sft", answers), ("dpo", pairs)):
        (folder / f"{method}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def main():
    folder, tokenizer = Path(JOB["inputs"]), transformers.AutoTokenizer.from_pretrained(JOB["tokenizer"])
    write_model(folder / "model", tokenizer)
    write_rows(folder, tokenizer)
    send({})


if __name__ == "__main__":
    main()
