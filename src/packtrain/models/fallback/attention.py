"""Packed attention inside a transformers model, through its registries of attention and mask functions.

Where the model builds a layer's mask, it gets a `PackedMask` instead, which holds the layout and which the model passes
on to its attention. A model that does anything else with its masks raises, rather than going silently wrong.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from packtrain.batch import Layout
from packtrain.ops.attention import packed_attention
from packtrain.ops.attention.bidirectional import Packing, bidirectional_attention
from packtrain.ops.attention.contract import QKV, AttentionParams

_NAME = "packtrain"
_LAYOUT, _ROUTED = "packtrain_layout", "packtrain_routed"
_IMPLEMENTATION = "_attn_implementation_internal"


class Unsuitable(Exception):
    """Says why a model cannot take a fast path, or cannot be trained at all."""


@dataclass(frozen=True)
class PackedMask:
    layout: Layout | Packing  # the second is an encoder's
    window: int | None
    # Within the window, a query sees the earlier keys, or those on both sides. A model may build masks that are
    # neither, as long as no layer uses them.
    is_causal: bool
    is_bidirectional: bool


def configs_in(model: nn.Module) -> list[PreTrainedConfig]:
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())


@contextmanager
def packed_attention_in(configs: Iterable[Any], layout: Layout | Packing) -> Iterator[None]:
    """Switches the `configs` to packed attention while inside. Outside, the model generates with its own attention."""
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _describe_mask)
    before = [(config, config._attn_implementation) for config in configs if not hasattr(config, _LAYOUT)]
    for config, _ in before:  # past the setter, which would reach into sub-configs, and which a model may override
        vars(config).update({_LAYOUT: layout, _IMPLEMENTATION: _NAME})
    try:
        yield
    finally:
        for config, name in before:
            vars(config)[_IMPLEMENTATION] = name
            delattr(config, _LAYOUT)


def _describe_mask(
    *, mask_function: Callable[..., Tensor], config: Any, local_size: int | None = None, **_: Any
) -> PackedMask:
    """Finds the kind of mask. It probes distant positions, as real windows are long."""
    reach = local_size or 1 << 20
    queries = torch.tensor([reach + 1, 2 * reach + 1, 3 * reach - 1])[:, None]
    distances = torch.tensor([-reach - 1, -reach, -1, 0, 1, reach // 2, reach - 1, reach, reach + 1])  # query to key
    first = torch.zeros((), dtype=torch.int64)
    seen, limit = mask_function(first, first, queries, queries - distances), local_size or reach + 2
    kinds = (distances >= 0) & (distances < limit), distances.abs() <= limit
    is_causal, is_bidirectional = torch.stack([seen.eq(each).all() for each in kinds]).tolist()
    return PackedMask(getattr(config, _LAYOUT), local_size, is_causal, is_bidirectional)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query, key and value are [1, heads, tokens, head_dim]. The result is [1, tokens, heads, head_dim]."""
    if not isinstance(attention_mask, PackedMask):
        raise Unsuitable("it builds its own attention mask")
    layout = attention_mask.layout
    if isinstance(layout, Layout) and not attention_mask.is_causal:
        raise Unsuitable("its attention mask is neither causal nor a sliding window")
    if isinstance(layout, Packing) and not (attention_mask.is_bidirectional and softcap is None and s_aux is None):
        raise Unsuitable("its attention is not plain and bidirectional")
    unknown = [name for name, each in others.items() if isinstance(each, Tensor) and not name.endswith("position_ids")]
    if unknown or dropout:
        raise Unsuitable(f"its attention takes {(*unknown, 'dropout')[0]}")
    tokens = layout.tokens if isinstance(layout, Packing) else sum(segment.length for segment in layout.segments)
    if len(query) != 1 or not query.shape[2] == key.shape[2] == tokens:
        raise Unsuitable("its attention is not over the tokens themselves")
    _keep_routed(module)
    head_dim, value_dim = query.shape[-1], value.shape[-1]
    if value_dim < head_dim:  # flash attention needs equal head sizes
        value = functional.pad(value, (0, head_dim - value_dim))
    # Under autocast the rotation leaves queries and keys in fp32.
    dtype = torch.get_autocast_dtype(query.device.type) if torch.is_autocast_enabled(query.device.type) else value.dtype
    heads = QKV(*(each.squeeze(0).transpose(0, 1).to(dtype).contiguous() for each in (query, key, value)))
    params = AttentionParams(head_dim**-0.5 if scaling is None else scaling, attention_mask.window, softcap or None)
    if isinstance(layout, Layout):
        outputs = packed_attention(*heads, layout, params, s_aux)
    else:
        outputs = bidirectional_attention(heads, layout, params.scale, params.window)
    return (outputs[..., :value_dim] if value_dim < head_dim else outputs)[None], None


def _keep_routed(module: nn.Module) -> None:
    """Keeps the module on packed attention under activation checkpointing, which reruns it outside the context."""
    if not hasattr(module, _ROUTED):
        setattr(module, _ROUTED, True)
        module.forward = partial(_routed, module, module.forward)


def _routed(module: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    mask = next((each for each in (*arguments, *keywords.values()) if isinstance(each, PackedMask)), None)
    with packed_attention_in([module.config], mask.layout) if mask else nullcontext():
        return forward(*arguments, **keywords)
