import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5Attention, Qwen3_5TextRotaryEmbedding

from packtrain.batch import Layout, Segment
from packtrain.layers.context import Context
from packtrain.layers.gated_attention import GatedAttentionSpec
from packtrain.layers.norm import NormSpec
from packtrain.models.families.builders import attention_specs
from tests.support import tiny

TOKENS = 37


def test_gated_attention_equals_transformers(route):
    config = tiny.config("qwen3_5_text", head_dim=32, attn_implementation="sdpa")
    theirs = Qwen3_5Attention(config, 0).to(route.device).requires_grad_(False)
    norm = NormSpec(config.rms_norm_eps, offset=1.0)
    spec = attention_specs(config, norm, kind=GatedAttentionSpec, rotated_share=0.25, qk_norm="per_head")[0]
    ours = spec.build()
    layout, positions = Layout((Segment(-1, 0, TOKENS),)), torch.arange(TOKENS, device=route.device)
    names = [name for name, _ in theirs.named_parameters()]

    def reference(inputs, *weights):
        angles = Qwen3_5TextRotaryEmbedding(config).to(route.device)(inputs, positions.expand(3, 1, -1))
        named = dict(zip(names, weights, strict=True))
        return torch.func.functional_call(theirs, named, (inputs[None], angles, None))[0][0]

    def gated(inputs, *weights):
        named = dict(zip(names, weights, strict=True))
        named["projection.weight"] = torch.cat([named.pop(f"{name}.weight") for name in spec.qkv_names])
        named["output.weight"] = named.pop("o_proj.weight")
        for name, weight in named.items():  # they must stay in place until the backward pass
            ours.get_submodule(name.removesuffix(".weight"))._parameters["weight"] = weight
        context = Context({spec.rotary: spec.rotary(layout, positions)}, {spec: ours.plan(layout, inputs)})
        return ours(inputs, context)

    weights = [route.normal(*each.shape, seed=seed, scale=0.2) for seed, each in enumerate(theirs.parameters())]
    route.check(gated, reference, route.normal(TOKENS, config.hidden_size, seed=9), *weights)
