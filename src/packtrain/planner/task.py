"""What the planner is given, and what it chooses."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

from packtrain.config.base import flag
from packtrain.config.engine import EngineOptions, Recompute
from packtrain.data.workload import BatchWorkload, Workload
from packtrain.distributed.mesh import MeshShape
from packtrain.layers.cuda_graphs import TOKEN_MULTIPLE
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.splitting import blocks_of
from packtrain.models.summary import Matmul, ModelSummary
from packtrain.models.vision.costs import TowerSizes
from packtrain.ops.head import usual_scratch_bytes
from packtrain.ops.head_plan import Sizes
from packtrain.ops.tiles import ReferenceTiles
from packtrain.planner.gpus import Gpu

Role = Literal["teacher", "reward model"]


class MemoryConfig(NamedTuple):
    """The settings that trade time for memory, and change a result only by rounding. They have the options' names."""

    micro_batch_tokens: int
    recompute: Recompute
    head_scratch_mib: int | None
    cuda_graphs: bool

    @property
    def recomputes(self) -> bool:
        """Whole blocks."""
        return self.recompute in ("blocks", "offload")

    @property
    def offloads(self) -> bool:
        return self.recompute == "offload"

    @property
    def flags(self) -> str:
        shown = {key: value for key, value in self._asdict().items() if value is not None and value is not True}
        return " ".join(f"{flag(key)} {str(value).lower()}" for key, value in shown.items())


class _FusedTiles(NamedTuple):
    """What the head's plan asks of its Triton kernels, which a machine without Triton must know too."""

    operations_per_byte: int = 230

    def scratch_bytes_per_row(self, vocabulary: int, width: int) -> int:
        return 12 * -(-vocabulary // 256)


class FrozenTask(NamedTuple):
    """A teacher runs before each micro-batch, and a reward model after sampling."""

    role: Role
    summary: ModelSummary
    fp8: bool
    is_held: bool  # as a second model, whole on each rank; or else it is the trained model's base

    @classmethod
    def of(cls, role: Role, spec: ModelSpec, options: EngineOptions, *, is_held: bool = True) -> "FrozenTask":
        return cls(role, ModelSummary.of(spec, options).with_lora(0), options.fp8, is_held)


class Task(NamedTuple):
    summary: ModelSummary
    workload: Workload
    gpu: Gpu
    mesh: MeshShape
    itemsize: int  # of the compute type
    fp8: bool = False
    master_weights: bool = False
    reference: ModelSummary | None = None  # a model that is loaded to score, and freed, before this one
    frozen: tuple[FrozenTask, ...] = ()
    host_room: float = math.inf  # the bytes that each rank may pin for offloaded activations

    @property
    def teacher(self) -> FrozenTask | None:
        return next((each for each in self.frozen if each.role == "teacher"), None)

    def of_frozen(self, other: FrozenTask) -> "Task":
        mesh = MeshShape(replicas=self.data_ranks)
        return self._replace(summary=other.summary, fp8=other.fp8, mesh=mesh, frozen=())

    @property
    def tower(self) -> TowerSizes:
        """Of size 0 unless the job loads it."""
        costs = self.summary.tower
        return costs.sizes if costs and (self.workload.images or not costs.is_frozen) else TowerSizes()

    @property
    def has_fast_path(self) -> bool:
        return self.itemsize == 2

    @property
    def peak_flops(self) -> float:
        """One GPU's peak FLOP/s in the compute dtype."""
        return 1e12 * (self.gpu.teraflops if self.has_fast_path else self.gpu.fp32_teraflops)

    @property
    def data_ranks(self) -> int:
        return self.mesh.data

    @property
    def needs_whole_weights(self) -> bool:
        """The sampler reads them all, and 4-bit weights cannot be split. A reference takes the model's layout."""
        samples = self.workload.sampling is not None or self.workload.longest_reply > 0
        return samples or any(each.is_four_bit for each in (self.summary, self.reference) if each)

    @property
    def is_under_fsdp(self) -> bool:
        """Whether FSDP2 shards it, as it does transformers' layers. The decoder is sharded by buckets."""
        return self.mesh.shards > 1 and not self.summary.capabilities.model_parallel

    def replays(self, memory_config: MemoryConfig) -> bool:
        can_capture = self.summary.capabilities.cuda_graphs and self.has_fast_path
        can_capture &= self.mesh.data == self.mesh.size and not self.is_under_fsdp
        return memory_config.cuda_graphs and can_capture and not memory_config.offloads

    def padded(self, tokens: int, memory_config: MemoryConfig) -> int:
        pads = self.replays(memory_config) or (memory_config.offloads and self.has_fast_path)
        return tokens + -tokens % TOKEN_MULTIPLE if pads else tokens

    @property
    def matmuls_on_tensor_ranks(self) -> Counter[Matmul]:
        """What the tensor ranks hold and compute together. A matmul that stays whole counts for each."""
        return Counter({each: count * each.copies(self.mesh.tensor) for each, count in self.summary.matmuls.items()})

    @property
    def matmul_bytes(self) -> float:
        """Their weights and LoRA's, on all tensor ranks together."""
        return sum(
            (matmul.size * self.stored_bytes(matmul) + matmul.lora_parameters * self.itemsize) * count
            for matmul, count in self.matmuls_on_tensor_ranks.items()
        )

    def stored_bytes(self, matmul: Matmul) -> float:
        """The bytes of one of its weights."""
        if matmul.is_mxfp4 and not matmul.is_trained:
            return 1 / 2 + 1 / 32
        if self.in_four_bits(matmul):
            return 1 / 2 + 1 / 64 + 4 / (64 * 256)  # with two levels of scales
        return 1 if self.in_fp8(matmul) and not matmul.is_trained else self.itemsize

    def in_four_bits(self, matmul: Matmul) -> bool:
        """Whether its weight is held in NF4 or MXFP4, and unpacked for each use."""
        return (self.summary.is_four_bit and matmul.is_offered) or (matmul.is_mxfp4 and not matmul.is_trained)

    def in_fp8(self, matmul: Matmul) -> bool:
        return self.fp8 and matmul.is_offered and not self.in_four_bits(matmul)

    @property
    def stage_blocks(self) -> list[range]:
        """The blocks of each pipeline stage."""
        summary, stages = self.summary, self.mesh.stages
        head = summary.table * summary.blocks / max(summary.in_matmuls, 1)
        return [blocks_of(summary.blocks, head, number, stages) for number in range(stages)]

    def mfu(self, works: Iterable[BatchWorkload], seconds: float) -> float | None:
        """Model FLOPs as a share of all ranks' bf16 peak, also with FP8. Recomputation does not count."""
        if not (self.gpu.is_listed and self.has_fast_path and self.summary.capabilities.exact_plan):
            return None
        return sum(self.summary.flops(work.tokens, work.scored, work.pairs) for work in works) / (
            self.peak_flops * self.mesh.size * seconds
        )

    def tower_flops(self, tokens: int) -> float:
        """Of the tower's forward pass, for a batch of so many tokens with its share of images."""
        images = self.workload.images
        return self.tower.flops(images.share * tokens, images.mean) if images else 0

    def head(self, rows: int) -> Sizes:
        tiles = _FusedTiles() if self.has_fast_path else ReferenceTiles()
        return self.summary.head_sizes(rows, self.mesh.tensor, self.itemsize, tiles)

    def scratch_bytes(self, memory_config: MemoryConfig) -> int:
        usual = usual_scratch_bytes(on_gpu=True, is_trained=self.head(1).trained > 0)
        return memory_config.head_scratch_mib << 20 if memory_config.head_scratch_mib else usual
