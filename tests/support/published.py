"""Tiny models in the forms in which real ones are published, with towers, extra heads and older names."""

import json
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

from packtrain import Engine
from packtrain.models.families import FAMILIES
from tests.support import oracle, tiny

_TEXT = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "pad_token_id": 2,
    "eos_token_id": 0,
}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8}  # 10 sorts before 2 as text
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
_QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_QWEN_3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": _QWEN_ROPE["rope_parameters"] | {"partial_rotary_factor": 1.0},
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_GEMMA_4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "hidden_size_per_layer_input": 8,
}
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
_GEMMA_4_UNUSED = ["model.language_model.layers.3.self_attn.k_proj.weight"]
_GEMMA_4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
_PATCHES = {"image_size": 8, "patch_size": 2}


def _multimodal(folder, model_type, text, vision, *, extra=(), transposed=(), **settings):
    """`extra` are keys that the class has no use for, and `transposed` ends of keys that are stored that way."""
    tied = {"tie_word_embeddings": model_type.startswith(("gemma", "qwen3_5"))}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=_TEXT | text | tied, vision_config=dict(vision), **tied, **settings
    )
    torch.manual_seed(0)
    tiny.randomised(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    tensors = tensors_in(folder) | {key: torch.randn(4, 64).bfloat16() for key in extra}
    for key in tensors:
        if key.endswith(transposed):
            tensors[key] = tensors[key].mT.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _with_both_tied_tensors(folder):
    tensors = tensors_in(tiny.save_model(folder, "qwen3", tie_word_embeddings=True))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _named_as_the_text_class(folder):
    """Multimodal files whose config names the class of the text part."""
    path = BASES["qwen3_5"](folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"architectures": ["Qwen3_5ForCausalLM"]}))
    return folder


def _of_type(model_type, text, vision, **settings):
    return partial(_multimodal, model_type=model_type, text=text, vision=vision, **settings)


BASES = {
    **{family: partial(tiny.save_model, family=family) for family in FAMILIES},
    "tied_twice": _with_both_tied_tensors,
    "qwen3_moe": partial(tiny.save_model, family="qwen3_moe", **_EXPERTS),
    "glm4_moe_fallback": partial(tiny.save_model, family="glm4_moe", hidden_act="relu"),
    "qwen3_5": _of_type("qwen3_5", _QWEN_3_5, _QWEN_TOWER, extra=["mtp.fc.weight"]),
    "qwen3_5_fallback": _of_type("qwen3_5", _QWEN_3_5 | {"hidden_act": "gelu"}, _QWEN_TOWER, extra=["mtp.fc.weight"]),
    "qwen3_5_moe": _of_type(
        "qwen3_5_moe",
        _QWEN_3_5 | _EXPERTS | {"shared_expert_intermediate_size": 12},
        _QWEN_TOWER,
        extra=["mtp.layers.0.mlp.experts.0.up_proj.weight"],
    ),
    "qwen3_5_text_class": _named_as_the_text_class,
    "gemma3": _of_type("gemma3", {}, _TOWER | _PATCHES, mm_tokens_per_image=4),
    "gemma4": _of_type("gemma4", _GEMMA_4, _GEMMA_4_TOWER, extra=_GEMMA_4_UNUSED),
    "gemma4_moe": _of_type("gemma4", _GEMMA_4 | GEMMA_4_EXPERTS, _GEMMA_4_TOWER, extra=_GEMMA_4_UNUSED),
    "mistral3": _of_type("mistral3", {"model_type": "mistral"}, _TOWER | _PATCHES | {"head_dim": 8}),
    "qwen3_vl": _of_type("qwen3_vl", _QWEN_ROPE, _QWEN_TOWER),
    "qwen3_vl_moe": _of_type("qwen3_vl_moe", _QWEN_ROPE | _EXPERTS, _QWEN_TOWER, transposed=("experts.gate_up_proj",)),
}
EXAMPLES = tiny.documents([14, 9])


def tensors_in(folder):
    return {key: each for path in folder.glob("*model*.safetensors") for key, each in load_file(path).items()}


def in_class_of(base, folder=None):
    """The model in `folder`, or the base itself, in the class that the base names."""
    (name,) = json.loads((base / "config.json").read_text())["architectures"]
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = getattr(transformers, name).from_pretrained(folder or base, use_kernels=False, **options)
    assert not report["missing_keys"]
    return model


@torch.no_grad()
def logprobs_of(model, examples=EXAMPLES):
    sequences = (sequence for example in examples for sequence in example.sequences)
    return torch.cat([oracle.token_logprobs(model, tokens)[weights[1:] != 0] for tokens, weights in sequences])


def train_and_save(base, folder, examples=EXAMPLES, **options):
    """Returns the log-probabilities after two large steps."""
    engine = Engine(base, **{"dtype": "float32", "learning_rate": 0.01, "max_length": 512} | options)
    for _ in range(2):
        engine.forward_backward(examples)
        engine.step()
    engine.save(folder)
    return torch.cat(engine.logprobs(examples))
