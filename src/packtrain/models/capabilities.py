"""What a model can do, as one record. Code above `models/` asks this, and never tests a model's type."""

import sys
from dataclasses import dataclass

from transformers import PreTrainedConfig

from packtrain.errors import UsageError
from packtrain.layers.rotary import fixed_up_to

# The types of which `python -m tests.survey` says "exact without packing" under the transformers that CI tests, apart
# from hybrids that pack when all their layers are attention. Native types are here for when they take the fallback.
_UNPACKED_TYPES = (
    "axk2 bamba bart big_bird bigbird_pegasus blenderbot blenderbot-small bloom blt camembert data2vec-text "
    "deepseek_v32 deepseek_v4 doge falcon_h1 falcon_mamba gemma4_unified glm_moe_dsa got_ocr2 gpt_neo "
    "gpt_neox_japanese hy_v4 inkling_text jamba jetmoe kimi_linear llama4 llama4_text mamba mamba2 marian mbart "
    "megatron-bert minimax mpt mvp nemotron_h olmo_hybrid openai-gpt pegasus plbart qwen3_5 qwen3_5_moe "
    "qwen3_5_moe_text qwen3_5_text qwen3_next qwen4_exp qwen4_exp_text recurrent_gemma rembert roberta "
    "roberta-prelayernorm roformer rwkv trocr xglm xlm-roberta xlm-roberta-xl xlstm xmod zamba zamba2 zaya"
)
_PLAIN_LAYERS = {"attention", "full_attention", "sliding_attention"}


@dataclass(frozen=True)
class Capabilities:
    """The defaults are those of a model on transformers' layers."""

    shares_up_to: int = 0  # the length of the longest sequence whose prefix can be computed once
    fused_head: bool = True  # gives its logits; only loading a model on transformers' layers shows it
    cuda_graphs: bool = False
    fp8: bool = False
    offload: bool = False  # --recompute offload
    paged_decoding: bool = False
    model_parallel: bool = False  # tensor and pipeline parallelism
    shared_weights: bool = False  # with another process
    exact_plan: bool = False  # the planner can trace its layers

    def require(self, capability: str, flags: str, name: str) -> None:
        """Refuses the `flags` if the model lacks what they need."""
        if not getattr(self, capability):
            raise UsageError(
                f"{flags} needs packtrain's own decoder, and {name} runs on transformers' layers. Leave it out."
            )


def decoder_capabilities(config: PreTrainedConfig) -> Capabilities:
    return Capabilities(
        fixed_up_to(config.get_text_config()) or sys.maxsize,
        cuda_graphs=True,
        fp8=True,
        offload=True,
        paged_decoding=True,
        model_parallel=True,
        shared_weights=True,
        exact_plan=True,
    )


def fallback_capabilities(config: PreTrainedConfig, router_coefficient: float | None) -> Capabilities:
    """From the config alone. The model's checks on loading may correct `shares_up_to`."""
    text = config.get_text_config()
    longest = fixed_up_to(text) or sys.maxsize
    is_unpacked = not {config.model_type, text.model_type}.isdisjoint(_UNPACKED_TYPES.split())
    has_other_layers = not _PLAIN_LAYERS.issuperset(getattr(text, "layer_types", None) or ())
    return Capabilities(
        0 if is_unpacked or has_other_layers or router_loss_is_on(text, router_coefficient) else longest
    )


def router_loss_is_on(text_config: PreTrainedConfig, option: float | None) -> bool:
    """`option` is --router-aux-loss-coef."""
    if option is not None:
        return option > 0
    has_coefficient = any("aux_loss" in name and value for name, value in vars(text_config).items())
    return has_coefficient and getattr(text_config, "output_router_logits", False)
