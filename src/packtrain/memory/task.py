"""What the planner is given, and what it chooses."""

from collections.abc import Iterable
from typing import NamedTuple

from packtrain.config.base import flag
from packtrain.config.engine import Recompute
from packtrain.data.demand import Demand, Work
from packtrain.kernels.head import usual_scratch_bytes
from packtrain.kernels.head_plan import Sizes
from packtrain.kernels.tiles import TwinTiles
from packtrain.memory.gpus import Gpu
from packtrain.memory.outline import Layer, Outline
from packtrain.models.graphs import TOKEN_MULTIPLE
from packtrain.parallel.ranks import Grid


class Setup(NamedTuple):
    """The settings that trade time for memory, and change a result only by rounding. They have the options' names."""

    micro_batch_tokens: int
    recompute: Recompute
    head_scratch_mib: int | None
    cuda_graphs: bool

    @property
    def flags(self) -> str:
        shown = {key: value for key, value in self._asdict().items() if value is not None and value is not True}
        return " ".join(f"{flag(key)} {str(value).lower()}" for key, value in shown.items())


class _TunedTiles(NamedTuple):
    """What the head's plan asks of its Triton kernels, which a machine without Triton must know too."""

    operations_per_byte: int = 230

    def scratch_bytes_per_row(self, vocabulary: int, width: int) -> int:
        return 12 * -(-vocabulary // 256)


class Task(NamedTuple):
    outline: Outline
    demand: Demand
    gpu: Gpu
    grid: Grid
    itemsize: int  # of the compute type
    fp8: bool = False
    master_weights: bool = False
    reference: Outline | None = None  # a model that is loaded to score, and freed, before this one

    @property
    def is_tuned(self) -> bool:
        return self.itemsize == 2

    @property
    def peak_flops(self) -> float:
        """Of one card, in the compute type."""
        return 1e12 * (self.gpu.teraflops if self.is_tuned else self.gpu.fp32_teraflops)

    @property
    def data_ranks(self) -> int:
        return self.grid.replicas * self.grid.shards

    def replays(self, setup: Setup) -> bool:
        return setup.cuda_graphs and self.is_tuned and self.grid.keeps_model_whole and self.outline.shape is not None

    def padded(self, tokens: int, setup: Setup) -> int:
        return tokens + -tokens % TOKEN_MULTIPLE if self.replays(setup) else tokens

    def stored_bytes(self, layer: Layer) -> float:
        """Of one of its weights."""
        if self.outline.is_four_bit and layer.is_linear:
            return 1 / 2 + 1 / 64 + 4 / (64 * 256)  # with two levels of scales
        return 1 if self.fp8 and not layer.is_trained else self.itemsize

    def share_of_peak(self, works: Iterable[Work], seconds: float) -> float | None:
        """Of all ranks' bf16 peak, also with FP8. Recomputation does not count."""
        if not (self.gpu.is_listed and self.is_tuned and self.outline.shape):
            return None
        return sum(map(self.outline.flops, works)) / (self.peak_flops * self.grid.size * seconds)

    def head(self, rows: int) -> Sizes:
        vocabulary = -(-self.outline.vocabulary // self.grid.tensor)
        trained = vocabulary if self.outline.trains_head else min(self.outline.added_rows, vocabulary)
        tiles = _TunedTiles() if self.is_tuned else TwinTiles()
        return Sizes(rows, self.outline.hidden, vocabulary, trained, self.itemsize, tiles)

    def scratch_bytes(self, setup: Setup) -> int:
        usual = usual_scratch_bytes(on_gpu=True, is_trained=self.head(1).trained > 0)
        return setup.head_scratch_mib << 20 if setup.head_scratch_mib else usual
