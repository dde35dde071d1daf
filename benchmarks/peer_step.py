"""Times one peer's optimizer steps for compare.py.

Each peer is at its best: no trainer around it, batches already on the GPU, fused AdamW.
"""

import os
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

from turns import read_job

if read_job()["rows"][0]["name"].startswith("unsloth"):
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    import unsloth  # it patches transformers, so it must come first

import torch
import transformers
from peer_experts import EXPERT_PARAMETERS, compile_experts_apart, expert_imbalance
from plan import EQUAL
from setting import DEVICE, JOB, ON_GPU, WORKLOAD, peers_model, serve
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from packtrain.tools.bench.timing import time_steps

IS_ONE_DOCUMENT = WORKLOAD.equal_length == WORKLOAD.tokens
LIBRARY, _, VARIANT = JOB["rows"][0]["name"].partition("+")
HAS_EQUAL_ROWS = JOB["rows"][0]["group"] == EQUAL
FAMILY = WORKLOAD.shape["model_type"]
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
if FAMILY == "lfm2":
    TARGETS = ["q_proj", "k_proj", "v_proj", "in_proj", "out_proj", "w1", "w2", "w3"]
HAS_EXPERTS = FAMILY in ("qwen3_moe", "gpt_oss")
LORA = {"r": WORKLOAD.lora_r, "target_modules": list(WORKLOAD.lora_targets) or TARGETS}
# Unsloth finds the experts from these names. PEFT alone would give their fused gate and up twice the rank.
if HAS_EXPERTS and LIBRARY == "trl":
    LORA |= {"target_modules": TARGETS[:4], "target_parameters": EXPERT_PARAMETERS}


def documents(*, equal):
    for examples in WORKLOAD.batches(equal=equal):
        yield [torch.tensor(example.sequences[0].tokens, dtype=torch.int64, device=DEVICE) for example in examples]


def equal_rows():
    return [dict.fromkeys(("input_ids", "labels"), torch.stack(rows)) for rows in documents(equal=True)]


def padding_free_attention(module, query, key, value, attention_mask, *, offsets, longest, **_):
    """torch's flash kernel for ragged batches. transformers has no route of its own to it."""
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
    }


def attention_for_trl():
    if FAMILY == "gpt_oss":
        return "flex_attention" if ON_GPU and "flex" in VARIANT else "eager"
    return "padding_free" if ON_GPU and not (IS_ONE_DOCUMENT or HAS_EQUAL_ROWS) else "sdpa"


def trl_peer(layers):
    from trl.trainer.utils import add_fused_lm_head

    if layers == "liger":
        import liger_kernel.transformers as liger

        apply = getattr(liger, f"apply_liger_kernel_to_{FAMILY}")
        apply(fused_linear_cross_entropy=False)  # TRL's head is the faster
    transformers.AttentionInterface.register("padding_free", padding_free_attention)
    options = {"experts_implementation": "grouped_mm"} if HAS_EXPERTS else {}
    model = peers_model(WORKLOAD.config(), attn_implementation=attention_for_trl(), **options).train()
    add_fused_lm_head(model)
    blocks = model.model.layers
    if WORKLOAD.lora_r:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(**LORA), autocast_adapter_dtype=False)  # bf16 is faster
    if "compile" in layers:
        if HAS_EXPERTS and WORKLOAD.lora_r:
            compile_experts_apart(blocks)
        torch._dynamo.config.fail_on_recompile_limit_hit = True  # falling back to eager would flatter packtrain
        torch._dynamo.config.recompile_limit = 64  # each kind of block is compiled apart
        for block in blocks:
            block.compile()
    batches = equal_rows() if HAS_EQUAL_ROWS else map(padding_free_batch, documents(equal=False))
    return model, [batch | {"fused_lm_head": True} for batch in batches]


def unsloth_peer(checkpointing):
    folder, longest = str(Path(JOB["inputs"], "model")), max(4096, WORKLOAD.equal_length)
    recompute = {"use_gradient_checkpointing": "unsloth" if checkpointing else False}
    options = {"dtype": torch.bfloat16, "load_in_4bit": False, "full_finetuning": not WORKLOAD.lora_r}
    loader = (
        unsloth.FastModel if HAS_EXPERTS or FAMILY in ("qwen3_5_text", "gemma4_text") else unsloth.FastLanguageModel
    )
    model, _ = loader.from_pretrained(folder, max_seq_length=longest, **options, **recompute)
    if WORKLOAD.lora_r:
        model = loader.get_peft_model(model, **LORA, **recompute)
    model.for_training(**recompute)
    return model, equal_rows()


def import_ahead():
    """What would otherwise be imported on the GPU's time."""
    family = FAMILY.removesuffix("_text")
    modules = {"trl.trainer.utils": LIBRARY == "trl", "peft": WORKLOAD.lora_r}
    modules |= {"torch._inductor.compile_fx": "compile" in VARIANT, "liger_kernel.transformers": VARIANT == "liger"}
    modules |= {f"transformers.models.{family}.modeling_{family}": LIBRARY == "trl"}
    for module, is_needed in modules.items():
        if is_needed:
            import_module(module)


def measure(_):
    model, batches = unsloth_peer(VARIANT) if LIBRARY == "unsloth" else trl_peer(VARIANT)
    model.config.use_cache = False
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-5, weight_decay=0, fused=True)

    def step(batch):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=LIBRARY == "unsloth"):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    fastest_first = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel(fastest_first, set_priority=True) if IS_ONE_DOCUMENT else nullcontext():
        result = time_steps(step, batches, DEVICE, WORKLOAD.passes)
    if HAS_EXPERTS and LIBRARY == "trl":
        result["expert_imbalance"] = expert_imbalance(model, batches[0])
    return result | {"trained_parameters": sum(each.numel() for each in trained)}


if __name__ == "__main__":
    import_ahead()
    if ON_GPU and LIBRARY == "trl" and FAMILY == "qwen3_5_text":  # Unsloth brings kernels of its own
        from fla_kernels import use_fla

        use_fla()
    serve(measure)
