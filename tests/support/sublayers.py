"""Every kind of sublayer that a family uses, and some awkward ones, each as a small model of its own."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from packtrain.layers.block import Branch, LayerSpec
from packtrain.layers.gated_attention import GatedAttentionSpec
from packtrain.layers.linear import Linear
from packtrain.layers.mlp import Mlp, MlpSpec
from packtrain.layers.moe import MoeSpec
from packtrain.layers.norm import NormSpec
from packtrain.layers.router import Router
from packtrain.layers.shared_kv_attention import SharedKvAttentionSpec
from packtrain.layers.sublayer import Sublayer, SublayerSpec, divided
from packtrain.models.decoder import Decoder
from packtrain.models.families import FAMILIES, architecture_of
from packtrain.models.families.architecture import Architecture
from packtrain.ops.fp8 import Operand
from tests.support import tiny

HIDDEN = 128
SIZES = {"hidden_size": HIDDEN, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 32}
EXPERT_SIZES = {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 32}
WINDOW = {"sliding_window": 6}
SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW,
    "gemma2": WINDOW | {"attn_logit_softcapping": 2.0},
    "lfm2": {"conv_bias": True},
    "qwen3_5_text": tiny.CALM_DELTA_NET
    | {"linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 16},
    "phi3": {"partial_rotary_factor": 0.75},
    **{family: WINDOW | {"global_head_dim": 64} for family in FAMILIES if family.startswith("gemma4")},
    "gemma4": WINDOW | tiny.GEMMA_4_EXPERTS | EXPERT_SIZES | {"global_head_dim": 64, "num_global_key_value_heads": 2},
    "gpt_oss": WINDOW,
    **dict.fromkeys(("qwen3_moe", "qwen3_5_moe_text", "glm4_moe"), EXPERT_SIZES),
}


@dataclass(frozen=True)
class RoutedSpec(SublayerSpec):
    """Under autograd: a router that is whole on every rank, scalars, a weight used twice, and one never used."""

    width: int = 64

    def build(self):
        return Routed(self)

    def split(self, parts):
        return replace(self, width=divided(self.width, parts, "units"))


class Routed(Sublayer):
    def __init__(self, spec):
        super().__init__(spec)
        self.router = nn.Parameter(torch.empty(2, HIDDEN))
        self.gain = nn.Parameter(torch.empty(spec.width))
        self.scale = nn.Parameter(torch.empty(1))
        self.shift = nn.Parameter(torch.empty(1), requires_grad=False)
        self.up, self.idle = (Linear(HIDDEN, [spec.width], [name]) for name in ("up_proj", "idle_proj"))
        self.down = Linear(spec.width, [HIDDEN], ["down_proj"], bias=True)

    def forward(self, inputs, context):
        # A scalar's gradient is one sum. As a factor of the outputs, it nearly cancels, and bf16 keeps one digit of it.
        first, second = (self.scale * functional.linear(inputs, self.router)).softmax(1).chunk(2, 1)
        mixed = first * self.up(inputs, context).tanh() + second * self.up(inputs.square(), context)
        return self.down((mixed + self.shift) * self.gain, context)


@dataclass(frozen=True)
class TwiceSpec(MlpSpec):
    """Written by hand: the MLP runs twice, and another linear layer never does."""

    def build(self):
        return Twice(self)

    def split(self, parts):
        return self


class Twice(Mlp):
    def __init__(self, spec):
        super().__init__(spec)
        self.idle = Linear(HIDDEN, [HIDDEN], ["idle_proj"])

    def taped_forward(self, inputs, context, tape):
        between = super().taped_forward(inputs, context, tape) / 4  # or rounding to bf16 would be amplified
        tape.save(between)
        return super().taped_forward(Operand(between), context, tape)

    refill_tape = taped_forward

    def taped_backward(self, grad, context, tape, needs_input_grad):
        grad, deferred = super().taped_backward(grad, context, tape, True)
        (between,) = tape.pop(1)
        if deferred is not None:
            deferred(between)
        return super().taped_backward(grad / 4, context, tape, needs_input_grad)


@dataclass(frozen=True)
class SideSpec(SublayerSpec):
    """The first layer hands its projection to the later ones."""

    is_first: bool

    def build(self):
        return Side(self)

    @property
    def reads(self):
        return {} if self.is_first else {"shared": HIDDEN}

    @property
    def writes(self):
        return ("shared",) if self.is_first else ()


class Side(Sublayer):
    def __init__(self, spec):
        super().__init__(spec)
        self.linear = Linear(HIDDEN, [HIDDEN], ["proj"])

    def forward(self, inputs, context):
        own = self.linear(inputs, context)
        if self.spec.is_first:
            context.sides["shared"] = own.sin()
        return own * context.sides["shared"].sigmoid()


def _kind(spec):
    """Specs that differ only in what this leaves out take the same code."""
    traits = {key: value for key, value in vars(spec).items() if isinstance(value, bool | str | None)}
    traits.pop("sees_whole_images", None)  # which changes nothing on text
    if params := getattr(spec, "params", None):
        is_partial = 2 * len(spec.rotary.frequencies_for(1)) < spec.head_dim
        traits |= {"window": params.window == 6, "softcap": bool(params.softcap), "partial": is_partial}
    if isinstance(spec, MoeSpec):
        traits |= {"scores": spec.router.scores, "biases": spec.experts.bias}
    if isinstance(spec, SharedKvAttentionSpec):
        traits |= {"reused": spec.reuses, "keys as values": len(spec.qkv_names) == 2}
    named = (key if value is True else value for key, value in traits.items() if value and "name" not in key)
    return " ".join([type(spec).__name__.removesuffix("Spec").lower(), *named])


def _smoothed(branch):
    """Gemma 4 does not scale its scores, YaRN enlarges them, and Qwen3.5's QK norms add 1 to weights around 1 here.

    With random weights, so sharp a softmax would amplify the rounding to bf16, in plain torch as in the kernels.
    """
    spec = branch.sublayer
    if not (isinstance(spec, SharedKvAttentionSpec | GatedAttentionSpec) or getattr(spec, "sinks", False)):
        return branch
    gain = (1 + spec.norm.offset) * spec.rotary._scale
    return branch._replace(sublayer=replace(spec, params=spec.params._replace(scale=spec.head_dim**-0.5 / gain**2)))


def all_experts_chosen():
    """In bf16, another packing flips a router's near-ties, and two runs then drift apart by several percent."""
    return patch.object(Router, "_choose", lambda _, scores: scores.argsort(1))


def _three_layers(branches, entry=None):
    return Architecture(tuple(LayerSpec((_smoothed(each),), HIDDEN, NormSpec(1e-6)) for each in branches), entry=entry)


def _case(branch, architecture):
    """The branch three times, or after whatever writes what it reads."""
    reads = branch.sublayer.reads.keys()
    if not reads:
        return _three_layers([branch] * 3)
    branches = [each for layer in architecture.layers for each in layer.branches]
    if writer := next((each for each in branches if reads & set(each.sublayer.writes)), None):
        return _three_layers([writer, branch, branch])
    alike = [each for each in branches if type(each.sublayer) is type(branch.sublayer)]
    return _three_layers(alike[:3], replace(architecture.entry, layers=3))


@cache
def cases():
    """By name, a model of three layers with one branch each."""
    found = {}
    for family in FAMILIES:
        architecture = architecture_of(tiny.config(family, **SIZES, **SETTINGS.get(family, {})))
        for layer in architecture.layers:
            for branch in layer.branches:
                if not branch.sublayer.writes:  # which is part of its reader's case
                    found.setdefault(_kind(branch.sublayer), _case(branch, architecture))
    own = {
        "routed": [RoutedSpec()] * 3,
        "twice": [TwiceSpec(HIDDEN, 96)] * 3,
        "sides": map(SideSpec, [True, False, False]),
    }
    return found | {name: _three_layers(Branch("part", spec, "norm") for spec in specs) for name, specs in own.items()}


def uses_sides(name):
    return any(layer.branches[0].sublayer.reads for layer in cases()[name].layers)


@contextmanager
def as_llama(name):
    """Inside, a Llama's config stands for the case's layers."""
    architecture = cases()[name]
    with patch.dict(FAMILIES, llama=lambda _: architecture):
        yield


def save_model(folder, name):
    config, generator = tiny.config("llama", **SIZES, num_hidden_layers=3), torch.Generator().manual_seed(0)
    with as_llama(name):
        model = Decoder(config)
    tensors = {}
    for key, parameter, rows in model.named_slices():
        noise = torch.randn(parameter[rows].shape, generator=generator)
        tensors[key] = 1 + 0.3 * noise if noise.ndim == 1 else 1.5 * noise / noise.shape[-1] ** 0.5
        if key.endswith("proj.bias"):  # around 1, they would make all tokens alike, and gradients cancel
            tensors[key] = 0.3 * noise
        tensors[key] += tiny.SLOW_DECAY * key.endswith("A_log")
        tensors[key] = tensors[key].squeeze() if key.endswith((".scale", ".shift")) else tensors[key]
    tensors |= {key: 0.1 * torch.randn(each.shape, generator=generator) for key, each in model.stored_buffers().items()}
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    save_file({key: each.bfloat16() for key, each in tensors.items()}, folder / "model.safetensors")
    return folder
