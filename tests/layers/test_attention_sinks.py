"""Attention with sinks against gpt-oss's in transformers."""

import pytest
import torch
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssAttention, GptOssRotaryEmbedding

from packtrain.data.packing import Tree, collate
from packtrain.layers.context import Context
from packtrain.layers.tape import taped_call
from packtrain.models.families.builders import attention_biases, attention_specs, sliding_windows
from packtrain.ops.fp8 import Operand
from tests.support import tiny
from tests.support.oracle import error

PUBLISHED_ROPE = {  # under the keys of gpt-oss-20b's config.json
    "rope_theta": 150000,
    "rope_scaling": {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "rope_type": "yarn",
        "truncate": False,
    },
}
HIDDEN = 24
EXAMPLES = [*tiny.documents([1, 19]), tiny.tree(13, [9, 1, 4])]
USUAL, EXTREME = [-1.0, 0.5, 2.0, 4.0], [-1e4, 1.0, 1e4, -60.0]


def config_with(**settings):
    return GptOssConfig.from_dict({"num_hidden_layers": 2} | PUBLISHED_ROPE | settings, attn_implementation="eager")


def specs_of(config):
    return attention_specs(config, windows=sliding_windows(config), sinks=True, **attention_biases(config))


def test_the_published_rotary_settings_give_transformers_rotations():
    positions = torch.tensor([0, 1, 127, 4095, 4096, 131_071])
    config, rounded = config_with(), config_with(rope_scaling=PUBLISHED_ROPE["rope_scaling"] | {"truncate": True})
    found, other = (
        (rotary := specs_of(each)[0].rotary).at(positions, rotary.frequencies_for(131_072))
        for each in (config, rounded)
    )
    assert torch.equal(found, torch.cat(GptOssRotaryEmbedding(config)(found, positions[None]), 2)[0])
    assert error(other, found) > 0.1


def paths_in(examples):
    """The batch's rows along each sequence, from the tokens alone."""
    rows = {}
    return [
        [rows.setdefault((index, *tokens[: last + 1].tolist()), len(rows)) for last in range(len(tokens))]
        for index, example in enumerate(examples)
        for tokens, _ in example.sequences
    ]


@pytest.mark.parametrize(
    ("layer", "sinks", "trains_sinks"),
    [(0, USUAL, True), (1, USUAL, True), (0, EXTREME, True), (1, USUAL, False)],
    ids=["window", "full", "extreme", "frozen"],
)
def test_outputs_and_gradients_equal_transformers(route, layer, sinks, trains_sinks):
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = config_with(**sizes, sliding_window=5)
    theirs, spec = GptOssAttention(config, layer).to(route.device), specs_of(config)[layer]
    ours = spec.build()
    batch, paths = collate([Tree(each, 0) for each in EXAMPLES]).to(torch.device(route.device)), paths_in(EXAMPLES)
    values = {
        name: route.normal(*each.shape, seed=seed, scale=0.2)
        for seed, (name, each) in enumerate(theirs.named_parameters())
    }
    values["sinks"] = torch.tensor(sinks).to(route.device, route.dtype)
    frozen = {} if trains_sinks else {"sinks": values.pop("sinks")}

    def reference(inputs, *weights):
        named, outputs = frozen | dict(zip(values, weights, strict=True)), []
        for rows in paths:
            positions = torch.arange(len(rows), device=route.device)
            distance = positions[:, None] - positions
            is_hidden = (distance < 0) | (distance >= (theirs.sliding_window or len(rows)))
            mask = inputs.new_zeros(distance.shape).masked_fill(is_hidden, -torch.inf)
            angles = GptOssRotaryEmbedding(config)(inputs, positions[None])
            outputs.append(torch.func.functional_call(theirs, named, (inputs[None, rows], angles, mask))[0][0])
        return torch.cat(outputs)

    def packed(inputs, *weights):
        named = frozen | dict(zip(values, weights, strict=True))
        for kind in ("weight", "bias"):
            ours.projection._parameters[kind] = torch.cat([named[f"{name}.{kind}"] for name in spec.qkv_names])
            ours.output._parameters[kind] = named[f"o_proj.{kind}"]
        ours._parameters["sinks"] = named["sinks"]
        rotation = spec.rotary(batch.layout, batch.positions)
        context = Context({spec.rotary: rotation}, {spec: ours.plan(batch.layout, inputs)})

        def backward(grad, tape, needs_input_grad):
            grad_inputs, deferred = ours.taped_backward(grad, context, tape, needs_input_grad)
            deferred(inputs)
            return grad_inputs

        outputs = taped_call(
            lambda inputs, tape: ours.taped_forward(Operand(inputs), context, tape), backward, inputs, ours.parameters()
        )
        return torch.cat([outputs[rows] for rows in paths])

    route.check(packed, reference, route.normal(len(batch.tokens), HIDDEN, seed=20), *values.values())
