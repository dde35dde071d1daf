"""What the layers know of a batch besides its hidden states."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from packtrain.ops.movable import Movable


class LayerCache(NamedTuple):
    """One sublayer's part of the sampler's cache. A decoding step's CUDA graph outlives it, so both parts can move."""

    pages: Movable  # [pages, *page_shape]
    page_ids: Tensor  # in a prefill each token's page, [tokens]; in decoding the page table, [sequences, pages]
    states: Movable  # [slots, *state_shape] in fp32


class Prefill(NamedTuple):
    """Whole prompts pass through the layers, which fill their caches.

    Decoding begins by taking a prompt's last token again, so a recurrent state is the one *before* that token.
    """

    caches: Mapping[nn.Module, LayerCache]
    positions: Tensor  # [tokens]
    slots: Tensor  # [sequences]
    last_rows: Tensor  # [sequences]


class Decode(NamedTuple):
    """One new token of each sequence passes through the layers, which read their caches and update them."""

    caches: Mapping[nn.Module, LayerCache]
    positions: Tensor  # [sequences]
    slots: Tensor  # [sequences]


class Context:
    """A plain class, since FSDP2 would copy a tuple or a dataclass on its way into each block."""

    def __init__(
        self,
        rotations: dict[Hashable, Tensor],
        plans: dict[Hashable, Any],
        dropout_keys: Tensor | None = None,
        overwrites: bool = False,
    ) -> None:
        self.rotations = rotations  # by `Rotary`
        self.plans = plans  # by spec: what its sublayers' `plan` made of the batch's layout
        self.dropout_keys = dropout_keys  # [tokens], for LoRA's dropout
        self.overwrites = overwrites  # see `TrainableModel.overwritten`
        self.sampling: Prefill | Decode | None = None
        self.sides: dict[str, Tensor] = {}  # what a sublayer hands to later ones; see `SublayerSpec.reads`
        self.side_grads: dict[str, Tensor] = {}
        self.router_sums: Tensor | None = None  # see `layers/router_loss.py`
        self.router_grad: Tensor | None = None  # of those sums

    @property
    def graph_inputs(self) -> tuple[Any, ...]:
        """The constructor's arguments, which a CUDA graph copies in."""
        return self.rotations, self.plans, self.dropout_keys, self.overwrites
