"""Small models, a small tokenizer and small data, all made without a network."""

import json
from functools import cache

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from packtrain import Example

transformers.logging.disable_progress_bar()

VOCABULARY = 331  # odd, so that no tile or shard divides it
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DELTA_NET = {
    "full_attention_interval": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}
# For comparisons over several steps. Where a head's result is nearly 0, its norm would amplify the rounding.
CALM_DELTA_NET = {"rms_norm_eps": 1e-2}
SLOW_DECAY = -4.0  # added to the delta rule's log rate; as initialised, its state forgets within a token
WORDS = ["the", "red", "boat", "sails", "past", "a", "quiet", "harbour", "at", "dawn"]
GEMMA_4_DENSE = {  # makes a gemma4_text like the dense sizes
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
GEMMA_4_EXPERTS = GEMMA_4_DENSE | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3}
GEMMA_4_EXPERTS |= {"moe_intermediate_size": 20}
_ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 20}
_MIXTURES = {
    "qwen3_moe": _ROUTED | {"num_experts": 7, "norm_topk_prob": True, "head_dim": 16},
    "qwen3_5_moe_text": _ROUTED | DELTA_NET | {"num_experts": 7, "shared_expert_intermediate_size": 28},
    "mixtral": {"num_local_experts": 5},
    "glm4_moe": _ROUTED | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5},
    # The limit is low, so that the clamps take effect. transformers 5.17 has 7 whatever the config says.
    "gpt_oss": {
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "head_dim": 16,
        "sliding_window": 6,
        "swiglu_limit": 1.5 if hasattr(transformers.GptOssConfig, "swiglu_limit") else 7.0,
    },
}
_GEMMA_4_SIZES = {"head_dim": 16, "global_head_dim": 24, "sliding_window": 6, "final_logit_softcapping": 7.0}
_GEMMA_4 = {
    # Like the E sizes: layers 1 and 2 hand their keys and values to the last three.
    "gemma4_text": _GEMMA_4_SIZES
    | {
        "num_hidden_layers": 6,
        "layer_types": [*["sliding_attention"] * 2, *["full_attention", "sliding_attention"], *["full_attention"] * 2],
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gemma4_unified_text": _GEMMA_4_SIZES
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
    },
}


@cache
def _tokenizer_json():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([" ".join([*WORDS, "user", "assistant"])] * 10, trainer)
    return core.to_str()


def tokenizer(template=CHATML, *, adds_bos=False):
    core = Tokenizer.from_str(_tokenizer_json())
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    special = {"eos_token": "<|endoftext|>", "bos_token": "<s>", "pad_token": "<|im_end|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def config(family, **overrides):
    if family == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision |= {"image_size": 8, "patch_size": 2}
        text = config("gemma3_text", **overrides).to_dict()
        return transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    if family in ("gemma4", "gemma4_unified"):
        return _gemma4_with_towers(family, config(f"{family}_text", **overrides))
    if family in ("gemma4_text", "gemma4_unified_text"):
        overrides = _GEMMA_4[family] | overrides
    if family in ("qwen3_5", "qwen3_5_moe", "qwen3_vl"):
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
        text = config(f"{family}_text", **overrides).to_dict()
        return transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "pad_token_id": 2,
        "eos_token_id": 0,
        **({"head_dim": 16} if family in ("qwen3", "qwen3_vl_text", "gemma2", "gemma3_text") else {}),
        **({"full_attn_idxs": [1], "block_multiple_of": 16} if family == "lfm2" else {}),
        **(DELTA_NET if family == "qwen3_5_text" else {}),
        **_MIXTURES.get(family, {}),
    }
    return transformers.AutoConfig.for_model(family, **settings | overrides)


def _gemma4_with_towers(family, text):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "use_clipped_linears": True}
    if family == "gemma4_unified":
        vision = {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4}
    placeholders = {"image_token_id": 7, "video_token_id": 329, "audio_token_id": 330}
    parts = {"text_config": text.to_dict(), "vision_config": vision | {"patch_size": 2}}
    return transformers.AutoConfig.for_model(family, **parts, **placeholders)


def model(family, **overrides):
    torch.manual_seed(0)
    return randomised(transformers.AutoModelForCausalLM.from_config(config(family, **overrides)))


@torch.no_grad()
def randomised(built):
    """Peaked logits and uneven norms and biases, since flat ones hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    ends = [getattr(module, "weight", None) for module in (built.get_input_embeddings(), built.get_output_embeddings())]
    for name, parameter in built.named_parameters():
        if parameter.ndim > 1:
            spread = 3 if any(parameter is each for each in ends) else 1
            parameter.normal_(0, spread / max(*parameter.shape[1:], 1) ** 0.5, generator=generator)
        else:  # around the model's own start, which is 1 for most norms and 0 for Gemma's
            parameter.round_().add_(0.3 * torch.randn(parameter.shape, generator=generator))
        if name.endswith("linear_attn.A_log"):
            parameter += SLOW_DECAY
    for name, buffer in built.named_buffers():
        if name.endswith("e_score_correction_bias"):  # as in published models, bf16 cannot tell these apart
            buffer.normal_(40, 0.1, generator=generator)
    for layer in built.modules():
        if hasattr(layer, "layer_scalar"):  # Gemma 4, which has the scale of its scores in these weights
            layer.layer_scalar.uniform_(0.5, 1.5, generator=generator)
            layer.self_attn.q_norm.weight /= layer.self_attn.head_dim**0.5
    return built


def save_model(folder, family, *, template=CHATML, **overrides):
    model(family, **overrides).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def chats(count, seed=0):
    generator = np.random.default_rng(seed)

    def turn(role):
        return {"role": role, "content": " ".join(generator.choice(WORDS, generator.integers(1, 9)))}

    return [{"messages": [turn(role) for role in ["user", "assistant"] * (1 + index % 2)]} for index in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sequence(generator, length, prefix=()):
    """Random tokens after `prefix`, with unequal weights, some of them 0. The last token is always scored."""
    tokens = np.concatenate([np.array(prefix, int), generator.integers(VOCABULARY, size=length)])
    weights = generator.uniform(0.5, 2, len(tokens)) * (generator.random(len(tokens)) < 0.7)
    weights[-1] = 1
    return tokens, weights


def documents(lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [Example.of(sequence(generator, length)) for length in lengths]


def tree(trunk, branches, seed=0):
    generator = np.random.default_rng(seed)
    prefix = generator.integers(VOCABULARY, size=trunk)
    sequences = [sequence(generator, length, prefix) for length in branches]
    for index, (tokens, weights) in enumerate(sequences):
        tokens[trunk], weights[trunk] = index, 1.5  # they fork exactly here, and the trunk's end predicts each
    return Example.of(*sequences)
