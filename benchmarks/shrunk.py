"""Tiny stand-ins for the workloads, to try the scripts on a CPU."""

from dataclasses import replace

from packtrain.tools.bench.workloads import WORKLOADS

_TINY = WORKLOADS["tiny"]
_SIZES = {key: value for key, value in _TINY.shape.items() if key != "model_type"}
_DELTA_NET = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# These families take other paths through the scripts, so their stand-ins keep every kind of layer.
_OWN_SIZES = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_moe": _EXPERTS,
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 32},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 32,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 16,
    },
}


def shrunk(workload, vocabulary=_SIZES["vocab_size"]):
    own_sizes = _OWN_SIZES.get(workload.shape["model_type"])
    shape = workload.shape | _SIZES | own_sizes if own_sizes else _TINY.shape
    vocabularies = {key: vocabulary for key in shape if key.startswith("vocab_size")}
    tiny = replace(_TINY, shape=shape | vocabularies, lora_r=workload.lora_r, lora_targets=workload.lora_targets)
    return tiny if workload.median_length else replace(tiny, median_length=None, equal_length=tiny.tokens)
