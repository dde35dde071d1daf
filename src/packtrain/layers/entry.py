"""The stage before the first block, in a model whose blocks take more from each token than its embedding.

The tokens are looked up outside the CUDA graphs, in the embedding and in each further `Table`. The rows are joined into
one tensor, [tokens, hidden + the tables' widths], so that a graph or an autograd node still has one input and one
gradient. The entry turns that into the residual, and into the tensors in `Context.sides` that sublayers read.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from packtrain.layers.block import Stage


class Table(NamedTuple):
    """A further embedding, with a row for each token of the vocabulary."""

    name: str  # in the checkpoint, beside the embedding's
    width: int
    scale: float
    rows_key: str  # the setting of the config that states its number of rows


@dataclass(frozen=True)
class EntrySpec(ABC):
    hidden: int

    @property
    @abstractmethod
    def tables(self) -> tuple[Table, ...]: ...

    @abstractmethod
    def build(self) -> Stage:
        """Its attributes have the names that the checkpoint has beside the embedding's."""
