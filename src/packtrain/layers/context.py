"""What the layers know of a batch besides its hidden states."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from packtrain.layers.offload import Waiting
from packtrain.ops.movable import Movable


class LayerCache(NamedTuple):
    """One sublayer's part of the sampler's cache. A decoding step's CUDA graph outlives it, so both parts can move."""

    pages: Movable  # [pages, *page_shape]
    page_ids: Tensor  # in a prefill each token's page, [tokens]; in decoding the page table, [sequences, pages]
    states: Movable  # [slots, *state_shape] in fp32
    pages_read: Tensor | None = None  # by a prefill that continues; its `page_ids` may overwrite them


class Prefill(NamedTuple):
    """Prompts, or chunks of them, pass through the layers, which fill their caches.

    Decoding, or the next chunk, begins by taking the last token again, so a recurrent state is the one *before* that.
    """

    caches: Mapping[nn.Module, LayerCache]
    positions: Tensor  # [tokens]
    slots: Tensor  # [sequences]
    last_rows: Tensor  # [sequences]
    is_first: Tensor | None = None  # [sequences] which have nothing cached; None if none has anything

    @property
    def continues(self) -> bool:
        """Whether any sequence starts from cached tokens. The plans are then those of `plan_continued`."""
        return self.is_first is not None

    def states_before(self, states: Tensor) -> Tensor:
        """[slots, ...] -> [sequences, ...]: what each starts from, in a prefill that continues."""
        assert self.is_first is not None
        return states[self.slots].masked_fill_(self.is_first.view(-1, *[1] * (states.ndim - 1)), 0)


class Decode(NamedTuple):
    """One new token of each sequence passes through the layers, which read their caches and update them."""

    caches: Mapping[nn.Module, LayerCache]
    positions: Tensor  # [sequences]
    slots: Tensor  # [sequences]


class Context:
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
        self.gathered: dict[tuple[str, ...], tuple[Tensor, ...]] = {}  # side tensors with their cached rows
        self.side_grads: dict[str, Tensor] = {}
        self.router_sums: Tensor | None = None  # see `layers/router_loss.py`
        self.router_grad: Tensor | None = None  # of those sums
        self.offloaded: Waiting = []

    def of_rows(self, rows: slice, specs: Iterable[Hashable] = ()) -> "Context":
        """The context of a tile, for the sublayers with those specs; see `Sublayer.is_rowwise`. It holds views."""

        def cut(values: Tensor | None) -> Any:
            return None if values is None else values[rows]

        rotations = {rotary: cut(rotation) for rotary, rotation in self.rotations.items()}
        tile = Context(rotations, {spec: cut(self.plans[spec]) for spec in specs}, cut(self.dropout_keys))
        tile.sides = {name: cut(side) for name, side in self.sides.items()}
        tile.router_sums, tile.router_grad = cut(self.router_sums), cut(self.router_grad)
        return tile

    def add_side_grad(self, name: str, grad: Tensor) -> None:
        from_later = self.side_grads.get(name)
        self.side_grads[name] = grad if from_later is None else grad + from_later

    @property
    def graph_inputs(self) -> tuple[Any, ...]:
        """The constructor's arguments, which a CUDA graph copies in."""
        return self.rotations, self.plans, self.dropout_keys, self.overwrites
