"""One decoder for every family: the embedding, a block for each of the family's layer specs, a norm and a head."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from packtrain.batch import Batch, BatchImages, sent
from packtrain.config.engine import Recompute
from packtrain.layers.block import Block, FinalNorm, Stage
from packtrain.layers.context import Context
from packtrain.layers.cuda_graphs import TOKEN_MULTIPLE
from packtrain.layers.deepstack import AddFeatures, SplitFeatures
from packtrain.layers.embedding import Embedding
from packtrain.layers.grouped_linear import GroupedLinear
from packtrain.layers.heads import ClassHead, LanguageModelHead, OutputHead, Outputs
from packtrain.layers.linear import Linear
from packtrain.layers.lora import Lora
from packtrain.layers.moe import MoeBase, MoeSpec
from packtrain.layers.offload import HostMemory
from packtrain.layers.rotary import Rotary, rotaries_of
from packtrain.layers.router_loss import JoinSums, RouterLoss, SplitSums
from packtrain.layers.sublayer import Sublayer
from packtrain.models.capabilities import Capabilities, decoder_capabilities
from packtrain.models.classes import classes_of
from packtrain.models.fallback.outline import sites_in
from packtrain.models.families import architecture_of
from packtrain.models.trainable import NamedSlice, Site, TrainableModel
from packtrain.ops.backend import uses_triton
from packtrain.ops.head import ChunkLoss
from packtrain.ops.profiling import phase
from packtrain.ops.tiles import Logits

if TYPE_CHECKING:
    from packtrain.models.vision.tower import Tower


class Decoder(TrainableModel):
    """Its parameters are built empty. A classifier's config gives it a class head, and no language-model head."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.architecture = architecture = architecture_of(config)
        hidden, padding_id = architecture.layers[0].hidden, config.get_text_config().pad_token_id
        if padding_id is not None and padding_id < 0:
            padding_id += self.vocabulary
        self.embed_tokens = Embedding(self.vocabulary, hidden, padding_id, architecture.embedding_scale)
        for name, width, scale, _ in architecture.tables:
            self.add_module(name, Embedding(self.vocabulary, width, padding_id, scale))
        self.per_layer_tables = tuple(architecture.stored_path(f"{each.name}.weight") for each in architecture.tables)
        self.entry = None if architecture.entry is None else architecture.entry.build()
        self.layers = nn.ModuleList(map(Block, architecture.layers))
        levels = architecture.vision.deepstack if architecture.vision else 0
        self._split_features = SplitFeatures(hidden, levels) if levels else None
        self._add_features = [AddFeatures(hidden, level) for level in range(levels)]
        self.final = FinalNorm(hidden, architecture.layers[-1].norm)
        self.head: OutputHead
        self.embedding_name, self.head_name = architecture.end_names
        if (classes := classes_of(config)) is None:
            table = self.embed_tokens.weight
            weight = table if config.tie_word_embeddings else nn.Parameter(torch.empty_like(table))
            self.head = LanguageModelHead(weight, architecture.logit_softcap, architecture.logit_divisor)
        else:
            self.head = ClassHead(hidden, len(classes.names))
            self.head_name, self.class_head = "", (ClassHead.stored_as,)
        self.tower: Tower | None = None  # only if it is not frozen, and only in a pipeline's first stage
        self.rotaries = rotaries_of(each.spec for each in self.sublayers)
        self.constants = frozenset(name for name, each in self.base_parameters().items() if not each.requires_grad)
        specs = [branch.sublayer for layer in architecture.layers for branch in layer.branches]
        self._routers = [each.router for each in specs if isinstance(each, MoeSpec)]  # of all pipeline stages
        self._router_loss: RouterLoss | None = None

    def use_router_loss(self, coefficient: float) -> None:
        self._router_loss = RouterLoss(coefficient, len(self._routers)) if coefficient and self._routers else None

    def forward(self, batch: Batch, loss: ChunkLoss | None = None, residual: Tensor | None = None) -> Outputs:
        hidden, auxiliary = self.hidden_states(batch, residual), None
        if self._router_loss is not None:
            hidden, sums = hidden.tensor_split([self.final.hidden], 1)
            auxiliary = self._router_loss(sums, batch.layout)[: len(batch.scored.sequence_ids)]  # padding comes last
        hidden = self.exchange.watched(self.head, hidden.index_select(0, batch.scored.rows))
        if self.overwrites and hidden.requires_grad:  # an objective's loss need not lead back to the blocks
            hidden.register_hook(lambda _: setattr(self, "overwrites", False))
        with phase("head"):
            self.exchange.before_forward(self.head)
            outputs: Outputs = self.head(hidden, batch, loss, self.head_scratch_bytes, self._overwrites(self.head))
        return outputs._replace(auxiliary=auxiliary)

    def unevaluated_logits(self, batch: Batch) -> tuple[Tensor, Logits]:
        assert isinstance(self.head, LanguageModelHead)
        hidden = self.hidden_states(batch, None)[:, : self.final.hidden]
        return hidden.index_select(0, batch.scored.rows), self.head.logits(batch.temperature)

    def hidden_states(self, batch: Batch, residual: Tensor | None) -> Tensor:
        """All but the head. In a pipeline, `residual` comes from the stage before."""
        exchange = self.exchange
        if residual is None:
            exchange.before_forward(self.embed_tokens)
            residual = exchange.watched(self.embed_tokens, self._first_residual(batch))
        context = self.context(batch, residual)
        if self.graphs is not None and (outputs := self.graphs.run(residual, context)) is not None:
            return outputs
        for stage in self._stages_with_sums:
            exchange.before_forward(stage)
            residual = exchange.watched(stage, stage(residual, context))
        return residual

    def _overwrites(self, module: nn.Module) -> bool:
        return self.overwrites or self.exchange.overwrites(module)

    @property
    def has_auxiliary_loss(self) -> bool:
        return self._router_loss is not None

    @property
    def _sums_width(self) -> int:
        """The columns beside the residual that carry the router loss's sums."""
        return 0 if self._router_loss is None else 2 * self._routers[0].experts

    def _first_residual(self, batch: Batch) -> Tensor:
        embedded = self.embed(batch.tokens, batch.images)
        return functional.pad(embedded, (0, self._sums_width)) if self._sums_width else embedded

    @property
    def _stages_with_sums(self) -> list[Stage]:
        if not self._sums_width:
            return self.stages
        hidden = self.architecture.layers[0].hidden
        return [SplitSums(hidden), *self.stages, JoinSums(hidden, self._sums_width)]

    @cached_property
    def expert_load(self) -> Tensor | None:
        if not self._routers:
            return None
        load = torch.zeros(len(self.layers), self._routers[0].experts, dtype=torch.int64, device=self.device)
        for layer, row in zip(self.layers, load, strict=True):
            for module in layer.modules():
                if isinstance(module, MoeBase):
                    module.load = row
        return load

    def embed(self, tokens: Tensor, images: BatchImages | None = None) -> Tensor:
        """What the first of `stages` takes: the embeddings, and beside them any DeepStack levels or `tables`' rows."""
        padding_id = self.embed_tokens.padding_id
        if padding_id is not None:
            for placeholder in self.architecture.read_as_padding:
                tokens = tokens.masked_fill(tokens == placeholder, padding_id)
        rows: list[Tensor] = [each(tokens) for each in (self.embed_tokens, *self.tables)]
        if images is not None:
            rows[0] = self.require_vision().encode(images).merged(rows[0], len(self._add_features))
        return rows[0] if len(rows) == 1 else torch.cat(rows, 1)

    def context(self, batch: Batch, residual: Tensor, continued: Sequence[range] | None = None) -> Context:
        """`continued` has each segment's positions, in a prefill from cached tokens."""
        layout = batch.layout
        if batch.images is not None and (runs := self.require_vision().spec.bidirectional_rows(batch.images)):
            layout = replace(layout, bidirectional=runs)
        plans: Any = {
            spec: each.plan(layout, residual) if continued is None else each.plan_continued(layout, continued, residual)
            for spec, each in self._one_of_each.items()
        }
        rotations: Any = {each: each(layout, self.rotary_positions(batch, each)) for each in self.rotaries}
        self.noise.begin(batch.tokens, batch.positions)
        overwrites = self._overwrites(self.final) and torch.is_grad_enabled()
        return Context(rotations, plans, self.noise.dropout_keys, overwrites)

    def rotary_positions(self, batch: Batch, rotary: Rotary) -> Tensor:
        """For `rotary.at`. They are the tokens' places in their sequences, unless images lie on a grid."""
        if batch.images is None or (spec := self.require_vision().spec).grid is None:
            return batch.positions
        parts = zip(batch.images.sequences, batch.images.positions, strict=True)
        positions = np.concatenate([spec.rotary_positions(sequence)[own.start : own.stop] for sequence, own in parts])
        return rotary.interleaved(sent(torch.from_numpy(positions), batch.positions.device), spec.grid.sections)

    def load_vision_tower(self) -> None:
        if isinstance(self.layers[0], Block):  # a pipeline's later stages embed nothing
            super().load_vision_tower()

    @property
    def tables(self) -> list[Embedding]:
        """The embeddings besides `embed_tokens`."""
        return [getattr(self, each.name) for each in self.architecture.tables]

    @property
    def blocks(self) -> list[Block]:
        """Those of this pipeline stage."""
        return [each for each in self.layers if isinstance(each, Block)]

    @property
    def stages(self) -> list[Stage]:
        blocks = chain(*(pair for pair in zip_longest(self.layers, self._add_features) if isinstance(pair[0], Block)))
        return [each for each in (self.entry, self._split_features, *blocks, self.final) if isinstance(each, Stage)]

    @property
    def caching_stages(self) -> list[Stage]:
        """Those that a prefill must run: up to the last block that has something of its own in the sampler's cache."""
        stages = self.stages
        while len(stages) > 1 and not (isinstance(last := stages[-1], Block) and last.has_cache):
            stages.pop()
        return stages

    @property
    def sublayers(self) -> list[Sublayer]:
        return [sublayer for block in self.blocks for sublayer in block.sublayers]

    @cached_property
    def _one_of_each(self) -> dict[object, Sublayer]:
        """First asked for by a forward pass, when the model has been split."""
        return {each.spec: each for each in self.sublayers}

    def empty_residual(self, tokens: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        return torch.empty(tokens, self.architecture.layers[0].hidden + self._sums_width, dtype=dtype, device=device)

    @cached_property
    def capabilities(self) -> Capabilities:
        return decoder_capabilities(self.config)

    @property
    def is_capturable(self) -> bool:
        """Whether its blocks can run in a CUDA graph on the device that they are on."""
        weight = self.embed_tokens.weight
        return weight.is_cuda and uses_triton(weight) and all(each.is_capturable for each in self.sublayers)

    def check_kernels(self) -> None:
        like = next(self.parameters())
        if like.is_cuda and uses_triton(like):
            for sublayer in self.sublayers:
                sublayer.check_kernels(like)

    def use_graphs(self, enabled: bool) -> None:
        self.replay(self._stages_with_sums if enabled and self.is_capturable and not self.offloads else None)
        if self.offloads and uses_triton(next(self.parameters())):  # cuDNN's dense kernels take only such lengths
            self.token_multiple = TOKEN_MULTIPLE

    def anticipate(self, batch: Batch) -> None:
        """Also encodes the batch's images, if the tower is frozen."""
        if self.graphs is not None and (batch.images is None or self.tower is None):
            residual = self._first_residual(batch)  # for its shape, so the embeddings need not be gathered
            self.graphs.prepare(residual, self.context(batch, residual))

    def overwritten(self) -> list[nn.Parameter]:
        trained = [each.weight for block in self.blocks for each in block.handwritten_linears if each.is_trained]
        # A head alone would not pay for the second set of graphs.
        return [*trained, self.head.weight] if trained and self.head.has_vocabulary else trained

    def set_recomputation(self, level: Recompute) -> None:
        self.offloads = level == "offload"
        host_memory = HostMemory(self.device) if self.offloads else None
        for block in self.blocks:
            block.recompute, block.host_memory = level, host_memory
        for sublayer in self.sublayers:
            sublayer.saves_memory = self.offloads

    def sites(self) -> dict[str, Site]:
        sites, stored_path = {}, self.architecture.stored_path
        for path, module in self.named_modules():
            if isinstance(module, GroupedLinear):
                sites[stored_path(path)] = Site(module, module.inputs, slice(0, module.outputs), experts=module.experts)
            elif isinstance(module, Linear):
                for name, columns in module.slices.items():
                    site = Site(module, module.inputs, columns, is_offered=module.is_roundable)
                    sites[stored_path(f"{path.rpartition('.')[0]}.{name}")] = site
        if self.tower is not None:
            sites |= {
                name: site._replace(is_offered=False) for name, site in sites_in(self.tower.named_parts()).items()
            }
        return sites

    def attach(self, holder: nn.Module, lora: Lora) -> None:
        if isinstance(holder, nn.Linear):  # in the tower
            lora.hook_into(holder, lambda _: None)
        else:
            holder.lora = lora

    def resize_vocabulary(self, size: int) -> None:
        for parameter in dict.fromkeys(self.vocabulary_parameters().values()):
            resized = parameter.new_empty(size, parameter.shape[1])
            resized[: len(parameter)] = parameter.detach()[:size]
            parameter.data = resized
        for key in ("vocab_size", *(each.rows_key for each in self.architecture.tables)):
            setattr(self.config.get_text_config(), key, size)

    def untie(self) -> None:
        self.head.weight = nn.Parameter(self.embed_tokens.weight.detach().clone())
        untie_config(self.config)

    def base_slices(self) -> Iterator[NamedSlice]:
        for path, parameter in self.named_parameters(remove_duplicate=False):
            if not (path.endswith("_bytes") or ".lora." in path or path.startswith("tower.")):
                yield from (NamedSlice(name, parameter, rows) for name, rows in self._stored_as(path, parameter))
        for name, each in self._tower_tensors.items():
            if isinstance(each, nn.Parameter):
                yield NamedSlice(name, each, slice(0, len(each)))

    def stored_buffers(self) -> dict[str, Tensor]:
        own = ((path, buffer) for path, buffer in self.named_buffers() if not path.startswith("tower."))
        in_tower = {name: each for name, each in self._tower_tensors.items() if not isinstance(each, nn.Parameter)}
        return {name: buffer for path, buffer in own for name, _ in self._stored_as(path, buffer)} | in_tower

    @property
    def _tower_tensors(self) -> dict[str, Tensor]:
        return {} if self.tower is None else dict(self.tower.named_tensors())

    def _stored_as(self, path: str, tensor: Tensor) -> list[tuple[str, slice]]:
        """The names in transformers of the tensor at that path, each with its rows."""
        owner, _, kind = path.rpartition(".")
        module, stored_path = self.get_submodule(owner), self.architecture.stored_path
        if isinstance(module, Linear):
            parent = owner.rpartition(".")[0]
            return [(stored_path(f"{parent}.{name}.{kind}"), rows) for name, rows in module.slices.items()]
        name = stored_path(self.architecture.final_norm_name if owner == "final.norm" else owner)
        name = module.stored_as if isinstance(module, OutputHead) else name
        return [(name if isinstance(module, GroupedLinear) else f"{name}.{kind}", slice(0, len(tensor)))]


def untie_config(config: Any) -> None:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
