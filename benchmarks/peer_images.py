"""Times a peer's SFT and DPO on rows with images for compare.py: a warm epoch.

Each peer is at its best: no trainer around it, fused AdamW, and rows of like length in a step. Its images are already
decoded and on the GPU. As in TRL's trainers, both sides of a pair have the image, and the reference runs in each step.
"""

import json
import os
from pathlib import Path

from turns import read_job

if read_job()["rows"][0]["name"] == "unsloth":
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    import unsloth  # it patches transformers, so it must come first

import peft
import torch
import transformers
from PIL import Image
from setting import DEVICE, EPOCHS, JOB, LONGEST_PAIR, ON_GPU, PAIRS_IN_A_STEP, WORKLOAD, serve
from torch.nn import functional

from packtrain.config.engine import EngineOptions
from packtrain.engine.model_choice import open_model
from packtrain.models.hf.processor import load_processor
from packtrain.planner.gpu_memory import peak_memory, reset_peak_memory
from packtrain.tools.bench.timing import seconds

LIBRARY, _, VARIANT = JOB["rows"][0]["name"].partition("+")
INPUTS, LORA = Path(JOB["inputs"]), {"r": WORKLOAD.lora_r, "target_modules": list(WORKLOAD.lora_targets)}
MODEL = str(INPUTS / "model")
IGNORED = -100


def trl_model():
    from trl.trainer.utils import add_fused_lm_head

    dtype = torch.bfloat16 if ON_GPU else torch.float32
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype).to(DEVICE).train()
    add_fused_lm_head(model)
    blocks = model.model.language_model.layers
    model = peft.get_peft_model(model, peft.LoraConfig(**LORA), autocast_adapter_dtype=False)  # bf16 is faster
    if VARIANT == "compile":
        torch._dynamo.config.fail_on_recompile_limit_hit = True  # falling back to eager would flatter packtrain
        torch._dynamo.config.recompile_limit = 64
        for block in blocks:
            block.compile(dynamic=True)
    return model


def unsloth_model():
    plain = {"use_gradient_checkpointing": False}
    loader, options = unsloth.FastVisionModel, {"dtype": torch.bfloat16, "load_in_4bit": False}
    model, _ = loader.from_pretrained(MODEL, max_seq_length=LONGEST_PAIR, **options, **plain)
    model = loader.get_peft_model(model, **LORA, **plain)  # the tower has no layer of these names
    loader.for_training(model, **plain)
    return model


def batch_of(processor, rows, sides):
    """Padded on the right, where causal attention needs no mask."""
    asked = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": r["question"]}]}] for r in rows]
    prompts = processor.tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False) * len(sides)
    answers = [f"{row[side]}<|im_end|>" for side in sides for row in rows]
    images = [[Image.open(INPUTS / row["image"])] for row in rows] * len(sides)
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    batch = dict(processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt"))
    ends = batch.pop("attention_mask").sum(1, keepdim=True)
    lengths = torch.tensor([[len(processor.tokenizer.encode(each, add_special_tokens=False))] for each in answers])
    places = torch.arange(batch["input_ids"].shape[1])
    batch["labels"] = batch["input_ids"].where((ends - lengths <= places) & (places < ends), IGNORED)
    kept = int(len(places) - (ends - lengths).min()) + 1  # the last positions, which predict all the answers
    return {name: each.to(DEVICE) for name, each in batch.items()}, kept


def steps_of(method):
    """Each step's micro-batches. A step of pairs has two, to fit into 80 GB without recomputing."""
    processor = load_processor(open_model(MODEL, EngineOptions()))  # transformers' own, which here needs no torchvision
    rows = [json.loads(line) for line in (INPUTS / f"{method}.jsonl").read_text().splitlines()]
    rows.sort(key=lambda row: -torch.tensor(Image.open(INPUTS / row["image"]).size).prod())
    sides = ["answer"] if method == "sft" else ["chosen", "rejected"]
    size = PAIRS_IN_A_STEP // len(sides)
    batches = [batch_of(processor, rows[first : first + size], sides) for first in range(0, len(rows), size)]
    return [batches[first : first + len(sides)] for first in range(0, len(batches), len(sides))]


def logprobs(model, batch, kept):
    """Of each answer. Unsloth's fused head gives only a mean, so there they come from the last positions' logits."""
    if LIBRARY == "trl":
        return model(**batch, use_cache=False, fused_lm_head=True).log_probs.sum(1)
    inputs = {name: each for name, each in batch.items() if name != "labels"}
    logits = model(**inputs, use_cache=False, logits_to_keep=kept).logits[:, -kept:-1]
    losses = functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1 - kept :].flatten(), reduction="none")
    return -losses.view(len(logits), -1).sum(1)


def loss_of(model, method, batch, kept):
    if method == "sft":
        return model(**batch, use_cache=False, **({"fused_lm_head": True} if LIBRARY == "trl" else {})).loss
    with torch.no_grad(), model.disable_adapter():
        reference = logprobs(model, batch, kept)
    chosen, rejected = (logprobs(model, batch, kept) - reference).chunk(2)
    return -functional.logsigmoid(0.1 * (chosen - rejected)).mean()


def measure(row):
    method = row["group"]
    os.environ["UNSLOTH_RETURN_LOGITS"] = str(int(method == "dpo"))
    steps, model = steps_of(method), unsloth_model() if LIBRARY == "unsloth" else trl_model()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, lr=2e-5, weight_decay=0, fused=True), []

    def epoch():
        reset_peak_memory(DEVICE)
        for batches in steps:
            for batch, kept in batches:
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=LIBRARY == "unsloth"):
                    loss = loss_of(model, method, batch, kept)
                (loss / len(batches)).backward()
                losses.append(loss.detach())
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()

    _, *warm = (seconds(epoch, DEVICE) for _ in range(EPOCHS))
    return {
        "milliseconds": 1000 * min(warm) / len(steps),
        "pairs_per_second": PAIRS_IN_A_STEP * len(steps) / min(warm),
        "first_loss": float(losses[0]),
        "trained_parameters": sum(each.numel() for each in trained),
        **peak_memory(DEVICE),
    }


if __name__ == "__main__":
    if ON_GPU and LIBRARY == "trl":  # Unsloth brings kernels of its own
        from fla_kernels import use_fla

        use_fla()
    serve(measure)
