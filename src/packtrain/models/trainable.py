"""What the engine and the adapters need of a model, be it our decoder or the fallback."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from packtrain.batch import Batch, Example
from packtrain.config.engine import Recompute
from packtrain.errors import UsageError
from packtrain.layers.block import Stage
from packtrain.layers.cuda_graphs import TOKEN_MULTIPLE, Graphs
from packtrain.layers.exchange import Exchange
from packtrain.layers.grouped_linear import ExpertLora
from packtrain.layers.heads import Outputs
from packtrain.layers.linear import LinearBase, UnroundedLinear
from packtrain.layers.lora import Lora, Noise
from packtrain.layers.router import Router
from packtrain.layers.splits import Split
from packtrain.models.capabilities import Capabilities
from packtrain.models.hf.file_layout import FileLayout
from packtrain.models.vision.features import Vision
from packtrain.ops.head import ChunkLoss
from packtrain.ops.tiles import Logits
from packtrain.storage.tensor_files import Chunked


class NamedSlice(NamedTuple):
    name: str  # Hugging Face's or PEFT's
    parameter: nn.Parameter
    rows: slice


class Site(NamedTuple):
    """Where one of Hugging Face's linear layers is computed."""

    holder: nn.Module
    inputs: int
    columns: slice  # of the holder's outputs
    is_offered: bool = True  # to a new adapter; a vision tower's layers are not, and routers only by name
    experts: int = 0  # how many layers it stands for, if it is a stack of experts

    @property
    def is_router(self) -> bool:
        """Whether it weighs the routed experts or a shared one."""
        return isinstance(self.holder, UnroundedLinear)

    @property
    def is_bare(self) -> bool:
        """Whether transformers holds its weight as a parameter outside any linear module."""
        return self.experts > 0 or (isinstance(self.holder, Router) and not self.holder.spec.is_linear_module)


def use_fp8(module: nn.Module) -> None:
    for each in module.modules():
        if isinstance(each, LinearBase) and each.is_roundable and each.fits_fp8:
            each.use_fp8()


class TrainableModel(nn.Module, ABC):
    embedding_name: str
    head_name: str  # of the language-model head; empty if there is none
    class_head: tuple[str, ...] = ()  # the names of a classifier's modules after its backbone
    task_type = "CAUSAL_LM"  # of an adapter, for PEFT
    per_layer_tables: tuple[str, ...] = ()  # the names of further embeddings, whose rows go to each layer
    constants: frozenset[str] = frozenset()  # the names of the parameters that are stored, but never trained

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config, self.noise = config, Noise()
        self.trained_rows: dict[nn.Parameter, Tensor] = {}  # of the parameters that are trained only in part
        self.deferred: dict[str, Chunked] = {}  # the values of the parameters that are still on the meta device
        self.deferred_mxfp4: dict[str, tuple[Chunked, Chunked]] = {}  # for some of them, the bytes of values and scales
        self.file_layout: FileLayout | None = None  # if it was loaded from files, and is saved whole
        self.splits: dict[str, Split] = {}  # by name, the tensors of which this tensor rank holds a part
        self.partial_grads: set[str] = set()  # the whole ones that see only this rank's part of the work
        self.tied_across_stages: str | None = None  # the tensor that the other end of a pipeline holds too
        self.head_scratch_bytes: int | None = None
        self.offloads = False  # its blocks' inputs; a tree's trunk then does not count towards a micro-batch
        self.is_lora_off = False
        self.graphs: Graphs | None = None
        self.token_multiple = 1  # to which batches are padded
        self.needs_equal_calls = False  # on all ranks, since it gathers its weights for each; see `count_calls`
        self.overwrites = False  # true until a step's first backward pass; see `overwritten`
        self.exchange = Exchange()  # of weights and gradients with other ranks, during a pass
        self.vision: Vision | None = None  # if it reads images

    @abstractmethod
    def forward(self, batch: Batch, loss: ChunkLoss | None = None) -> Outputs:
        """The scored entries' log-probabilities. A per-token `loss` may be fused into the head."""

    @abstractmethod
    def unevaluated_logits(self, batch: Batch) -> tuple[Tensor, Logits]:
        """The scored rows' hidden states, and what makes logits of them. The model must be whole on this rank."""

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    def can_share(self, example: Example) -> bool:
        """Whether a prefix has the same hidden states in each of the example's sequences."""
        return example.longest <= self.capabilities.shares_up_to

    def count_calls(self, example: Example) -> int:
        """How often a model that cannot pack runs its blocks on a micro-batch of these sequences."""
        return sum(segment.length > 0 for segment in example.segments)

    def positions_for(self, example: Example) -> int:
        return example.longest

    @abstractmethod
    def set_recomputation(self, level: Recompute) -> None: ...

    @abstractmethod
    def sites(self) -> dict[str, Site]:
        """By module name, the linear layers that can take LoRA. The head is not among them."""

    @abstractmethod
    def attach(self, holder: nn.Module, lora: Lora) -> None: ...

    @abstractmethod
    def resize_vocabulary(self, size: int) -> None:
        """Resizes the embeddings and the head. New rows are not initialised."""

    @abstractmethod
    def untie(self) -> None: ...

    @abstractmethod
    def base_slices(self) -> Iterator[NamedSlice]:
        """The parameters under Hugging Face's names, a tied one under each of its names."""

    def require_vision(self) -> Vision:
        if self.vision is None:
            name = self.config.name_or_path or "This model"
            raise UsageError(f"{name} cannot read images. Choose an image-text model, or leave the images out.")
        return self.vision

    def load_vision_tower(self) -> None:
        """Reads a frozen tower now, rather than for the first image."""
        _ = self.require_vision().tower

    def in_vision_tower(self, name: str) -> bool:
        """Whether the module or tensor of that name is in the vision tower or its projector."""
        return self.vision is not None and self.vision.spec.holds(name)

    def anticipate(self, batch: Batch) -> None:
        """Captures this batch's CUDA graphs ahead of `forward`, while the GPU is busy."""

    def abandon(self) -> None:
        """Tells the model that its last forward pass will get no backward pass."""
        if self.graphs is not None:
            self.graphs.release()

    def check_kernels(self) -> None:
        """Lets the layers test their kernels on the GPU that they are now on, and choose slower ones if need be."""

    def use_graphs(self, enabled: bool) -> None:
        """Replays CUDA graphs from now on, if it can, and forgets any that it has."""

    def replay(self, stages: Sequence[Stage] | None) -> None:
        """The parameters must be final: a graph holds their addresses."""
        self.graphs = None if stages is None else Graphs(stages, self.exchange)
        self.token_multiple = 1 if stages is None else TOKEN_MULTIPLE

    @contextmanager
    def without_graphs(self) -> Iterator[None]:
        graphs, self.graphs = self.graphs, None
        try:
            yield
        finally:
            self.graphs = graphs

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For a pass whose results do not count. It makes no collectives, and captures no graph."""
        exchange, self.exchange = self.exchange, Exchange()
        try:
            with self.without_graphs():
                yield
        finally:
            self.exchange = exchange
            if self.vision is not None:
                self.vision.forget()

    @contextmanager
    def without_lora(self) -> Iterator[None]:
        holders: dict[Any, Lora | ExpertLora] = {
            each: lora for each in self.modules() if isinstance(lora := getattr(each, "lora", None), Lora | ExpertLora)
        }
        was_off, self.is_lora_off = self.is_lora_off, True
        try:
            for holder in holders:
                holder.lora = None
            with self.without_graphs():  # they would replay it
                yield
        finally:
            self.is_lora_off = was_off
            for holder, lora in holders.items():
                holder.lora = lora

    @property
    def has_auxiliary_loss(self) -> bool:
        """Whether the model itself adds a term to the loss, such as a router's."""
        return False

    @property
    def expert_load(self) -> Tensor | None:
        """[layers, experts], to which each backward pass adds how many tokens this rank's experts got."""
        return None

    def stored_buffers(self) -> dict[str, Tensor]:
        """The tensors that its files hold besides parameters."""
        return {}

    def overwritten(self) -> list[nn.Parameter]:
        """The parameters whose gradient sums a step's first micro-batch replaces, so that they need no clearing."""
        return []

    def named_slices(self) -> Iterator[NamedSlice]:
        """Every part of every parameter, once."""
        seen = set()
        for each in self.base_slices():
            if (place := (id(each.parameter), each.rows.start)) not in seen:
                seen.add(place)
                yield each
        for lora in self.modules():
            if isinstance(lora, Lora | ExpertLora):
                yield from map(NamedSlice._make, lora.named_slices())

    @staticmethod
    def decays(name: str, parameter: Tensor) -> bool:
        """Whether weight decay applies. Norms, biases and other vectors, such as a recurrence's rates, have none."""
        return parameter.ndim > 1 and not name.endswith("bias")

    def slices_by_parameter(self) -> dict[nn.Parameter, list[tuple[str, slice]]]:
        slices: dict[nn.Parameter, list[tuple[str, slice]]] = {}
        for name, parameter, rows in self.named_slices():
            slices.setdefault(parameter, []).append((name, rows))
        return slices

    def base_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters by Hugging Face's names. A fused or tied one is there several times."""
        return {name: parameter for name, parameter, _ in self.base_slices()}

    def vocabulary_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters with a row for each token. The embeddings are first."""
        parameters = self.base_parameters()
        names = (*self.end_weights, f"{self.head_name}.bias", *self.per_layer_tables)
        return {name: parameters[name] for name in names if name in parameters}

    @property
    def end_weights(self) -> tuple[str, str]:
        return f"{self.embedding_name}.weight", f"{self.head_name}.weight"

    @property
    def is_tied(self) -> bool:
        parameters, (embeddings, head) = self.base_parameters(), self.end_weights
        return parameters[embeddings] is parameters.get(head)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def keys_worth_a_token(self) -> int:
        """Attending to so many keys costs as much as a token's matmuls: 6 per hidden unit, but attention is slower."""
        return 3 * getattr(self.config.get_text_config(), "hidden_size", 1024)

    @property
    def vocabulary(self) -> int:
        return int(self.config.get_text_config().vocab_size)
