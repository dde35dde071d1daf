"""Times one peer's optimizer steps: peer_step.py WORKLOAD trl+compile | trl+liger | unsloth | unsloth+checkpointing.

Each peer is at its best: no trainer around it, batches already on the card, fused AdamW.
"""

import json
import os
import sys
from pathlib import Path

if sys.argv[2].startswith("unsloth"):
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    import unsloth  # it patches transformers, so it must come first

import torch
import transformers
from torch.nn.attention.varlen import varlen_attn

from packtrain.bench.timing import time_steps
from packtrain.bench.workloads import WORKLOADS

WORKLOAD, DEVICE = WORKLOADS[sys.argv[1]], torch.device("cuda")
LORA = {
    "r": WORKLOAD.lora_r,
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
}


def random_model(**options):
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(WORKLOAD.config(), dtype=torch.bfloat16, **options)


def documents(*, equal):
    for examples in WORKLOAD.batches(equal=equal):
        yield [torch.tensor(example.sequences[0].tokens, dtype=torch.int64, device=DEVICE) for example in examples]


def padding_free_attention(module, query, key, value, attention_mask, *, offsets, longest, **_):
    """The flash kernel that packtrain uses too. transformers has no route of its own to it."""
    flat = [heads.squeeze(0).transpose(0, 1) for heads in (query, key, value)]
    grouped = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}
    return varlen_attn(*flat, offsets, offsets, longest, longest, window_size=(-1, 0), **grouped).unsqueeze(0), None


def padding_free_batch(rows):
    lengths = [len(row) for row in rows]
    tokens, positions = torch.cat(rows)[None], torch.cat([torch.arange(n, device=DEVICE) for n in lengths])[None]
    return {
        "input_ids": tokens,
        "position_ids": positions,
        "labels": torch.where(positions == 0, -100, tokens),
        "offsets": torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int(),
        "longest": max(lengths),
        "fused_lm_head": True,
    }


def trl_peer(layers):
    from trl.trainer.utils import add_fused_lm_head

    if layers == "liger":
        import liger_kernel.transformers as liger

        apply = getattr(liger, f"apply_liger_kernel_to_{WORKLOAD.shape['model_type']}")
        apply(fused_linear_cross_entropy=False)  # TRL's head is the faster
    transformers.AttentionInterface.register("padding_free", padding_free_attention)
    model = random_model(attn_implementation="padding_free").train()
    add_fused_lm_head(model)
    blocks = model.model.layers
    if WORKLOAD.lora_r:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(**LORA), autocast_adapter_dtype=False)  # bf16 is faster
    if layers == "compile":
        torch._dynamo.config.fail_on_recompile_limit_hit = True  # falling back to eager would flatter packtrain
        for block in blocks:
            block.compile()
    return model, [padding_free_batch(rows) for rows in documents(equal=False)]


def unsloth_peer(checkpointing):
    folder = f"random-{sys.argv[1]}"
    if not Path(folder).exists():
        random_model().save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(os.environ["TOKENIZER"]).save_pretrained(folder)
        torch.cuda.empty_cache()
    recompute = {"use_gradient_checkpointing": "unsloth" if checkpointing else False}
    options = {"dtype": torch.bfloat16, "load_in_4bit": False, "full_finetuning": not WORKLOAD.lora_r}
    model, _ = unsloth.FastLanguageModel.from_pretrained(folder, 4096, **options, **recompute)
    if WORKLOAD.lora_r:
        model = unsloth.FastLanguageModel.get_peft_model(model, **LORA, **recompute)
    model.for_training(**recompute)
    return model, [dict.fromkeys(("input_ids", "labels"), torch.stack(rows)) for rows in documents(equal=True)]


def main(peer):
    library, _, variant = peer.partition("+")
    model, batches = unsloth_peer(variant) if library == "unsloth" else trl_peer(variant)
    model.config.use_cache = False
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-5, weight_decay=0, fused=True)

    def step(batch):
        with torch.autocast("cuda", torch.bfloat16, enabled=library == "unsloth"):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    print(json.dumps(time_steps(step, batches, DEVICE)))


if __name__ == "__main__":
    main(sys.argv[2])
