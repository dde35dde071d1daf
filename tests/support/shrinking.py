"""A small config for any model type of transformers, with limits short enough for a test's documents to pass them."""

import copy

import torch
import transformers

from tests.support import tiny
from tests.support.tiny import VOCABULARY

WINDOW = 24  # longer than the checks at loading reach, like a real one
LAYERS = 3
MOST_PARAMETERS = 30_000_000
_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model embed_dim emb_dim dim word_embed_proj_dim embedding_size embedding_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size d_embed hidden_size_global",
    96: "intermediate_size n_inner ffn_dim d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner dim_ff "
    "intermediate_size_mlp dense_intermediate_size feed_forward_size mlp_intermediate_size block_ff_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank global_head_dim expert_intermediate_size",
    16: "head_dim v_head_dim kv_channels attention_head_size dim_head d_head mamba_d_head mamba_head_dim mamba_headdim "
    "linear_key_head_dim linear_value_head_dim index_head_dim hidden_size_per_layer_input qk_head_dim swa_head_dim "
    "linear_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state state_size "
    "ssm_state_size mamba_chunk_size chunk_size laurel_rank time_step_rank mamba_dt_rank n_mamba_heads",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads index_n_heads "
    "swa_num_attention_heads linear_num_heads zero_expert_num",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads o_groups "
    "num_experts_per_token swa_num_key_value_heads",
    1: "n_shared_experts n_group topk_group first_k_dense_replace num_dense_layers n_groups mamba_n_groups",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_blocks",
    WINDOW: "sliding_window window_size attention_chunk_size attention_window_size floor_scale index_topk "
    "keep_window_size sliding_window_size local_attention",
    512: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_NEVER_UNSET = {"head_dim", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok", "n_shared_experts"}
_NO_ROUTER_LOSS = {"output_router_logits": False}  # transformers fails with it
_GEMMA_LAYERS = {
    "per_layer_config": {2: {"head_dim": 32}},
    "layer_types": ["sliding_attention"] * 2 + ["full_attention"],
}
_GEMMA_E = {  # the last layer reuses the keys and values of the one before it
    "per_layer_config": {layer: {"head_dim": 32} for layer in (1, 2)},
    "layer_types": ["sliding_attention"] + ["full_attention"] * 2,
    "num_kv_shared_layers": 1,
}
_GEMMA_3N = {
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "num_kv_shared_layers": 1,
    "intermediate_size": [96] * LAYERS,
}
_QWEN_4 = {
    f"indexer_{name}": size
    for name, size in {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": WINDOW, "compress_ratio": 4}.items()
}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention", "conv"]}
SPECIAL = {
    **dict.fromkeys(("doge", "granitemoe", "granitemoe_swa", "granitemoehybrid", "granitemoeshared"), _NO_ROUTER_LOSS),
    "gemma4_text": _GEMMA_E,
    "gemma4_unified_text": _GEMMA_LAYERS,
    **{name: {"text_config": _GEMMA_LAYERS} for name in ("gemma4", "gemma4_unified")},
    "gemma3n_text": _GEMMA_3N,
    "bamba": {"attn_layer_indices": [1], "z_loss_coefficient": 0.01},
    "blt": {"encoder_hash_byte_group_vocab": 101},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}, "output_router_logits": False},
    "falcon_h1": {"mamba_d_ssm": 128},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "mamba2": {"num_heads": 8},
    "qwen4_exp": {"text_config": _QWEN_4},
    "qwen4_exp_text": _QWEN_4,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "layers_block_type": ["hybrid", "mamba", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "hybrid_layer_ids": [1]},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(written):
    depth = next((written[key] for key in _SIZES[LAYERS].split() if isinstance(written.get(key), int)), None)
    result = {}
    for key, value in written.items():
        if key in ("_name_or_path", "output_attentions"):
            continue
        if isinstance(value, dict) and key.endswith("config"):
            value = _shrunk(value)
        elif key in SIZES and ((type(value) is int and value > 0) or (value is None and key in _NEVER_UNSET)):
            value = SIZES[key]
        elif key.endswith(("token_id", "token_index")) and isinstance(value, int | list):
            value = {"pad": 1, "bos": 3, "eos": 0}.get(key[:3], VOCABULARY - 1 - len(result) % 8)
        elif isinstance(value, list) and len(value) == depth and key != "architectures":
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            value = (kinds * LAYERS)[:LAYERS]  # one layer of each kind
        elif key in ("is_decoder", "output_router_logits"):
            value = True
        result[key] = value
    return result | (
        {key: LATENT[key] for key in LATENT.keys() & written.keys()} if written.get("kv_lora_rank") else {}
    )


def _updated(written, changes):
    for key, value in changes.items():
        written[key] = _updated(written[key], value) if key == "text_config" else value
    return written


def small_config(model_type, **overrides):
    kind = transformers.CONFIG_MAPPING[model_type]
    written = _updated(_shrunk(kind().to_dict()), copy.deepcopy(SPECIAL.get(model_type, {})) | overrides)
    return kind.from_dict(written | {"is_encoder_decoder": False})


def model(model_type, **overrides):
    config = small_config(model_type, **overrides)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if kind.config_class is not type(config):  # only the text part of a larger model
        config = config.get_text_config()
    with torch.device("meta"):
        size = kind(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return tiny.randomised(kind(config))


def save_model(folder, model_type, **overrides):
    model(model_type, **overrides).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
