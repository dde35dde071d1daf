"""The sizes of the workloads' text models, as the settings of a transformers config."""

from typing import Any


def _shape(vocabulary: int, hidden: int, layers: int, heads: int, head_dim: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "tie_word_embeddings": True,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": head_dim,
    }


LLAMA_8B = _shape(128_256, 4096, 32, 32, 128) | {
    "model_type": "llama",
    "tie_word_embeddings": False,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}

LFM2 = _shape(65_536, 2048, 16, 32, 64) | {  # LFM2-1.2B
    "model_type": "lfm2",
    "intermediate_size": 12_288,  # which LFM2 scales to 8,192
    "num_key_value_heads": 8,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
}

# Qwen3-0.6B with its vocabulary grown for speech tokens
NOTEBOOK = _shape(184_448, 1024, 28, 16, 128)

TINY = _shape(2048, 64, 2, 4, 16)

QWEN3_5_SMALL = _shape(248_320, 1024, 24, 8, 256) | {  # Qwen3.5-0.8B
    "model_type": "qwen3_5_text",
    "intermediate_size": 3584,
    "num_key_value_heads": 2,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262_144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}

QWEN3_5_4B = QWEN3_5_SMALL | {
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 32,
}

GEMMA4_E2B = _shape(262_144, 1536, 35, 8, 256) | {
    "model_type": "gemma4_text",
    "intermediate_size": 6144,
    "use_double_wide_mlp": True,
    "num_key_value_heads": 1,
    "global_head_dim": 512,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "sliding_window": 512,
    "num_kv_shared_layers": 20,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
    "final_logit_softcapping": 30.0,
}

QWEN3_4B = _shape(151_936, 2560, 36, 32, 128) | {"intermediate_size": 9728, "num_key_value_heads": 8}

QWEN3_30B_A3B = _shape(151_936, 2048, 48, 32, 128) | {
    "model_type": "qwen3_moe",
    "tie_word_embeddings": False,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

GPT_OSS_20B = _shape(201_088, 2880, 24, 64, 64) | {
    "model_type": "gpt_oss",
    "tie_word_embeddings": False,
    "intermediate_size": 2880,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
}
