"""What the planner knows of a model as a job trains it: counts, bytes and FLOPs, found with no weight in memory."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from packtrain.config.engine import EngineOptions, LoraOptions, Recompute, VisionOptions
from packtrain.errors import UsageError
from packtrain.layers.block import LayerSpec
from packtrain.layers.linear import LinearBase
from packtrain.layers.sublayer import CountPairs, Sublayer
from packtrain.models.added_tokens import AddedTokens
from packtrain.models.cache_layout import CacheLayout
from packtrain.models.capabilities import Capabilities, router_loss_is_on
from packtrain.models.costs import (
    BlockBytes,
    OffloadedBytes,
    block_bytes,
    entry_bytes,
    offloaded_bytes,
    recomputed_share,
    sublayers_of,
    top_k_by_linear,
)
from packtrain.models.decoder import Decoder
from packtrain.models.fallback.outline import (
    class_head,
    end_names,
    is_inside,
    outline_of,
    per_layer_tables,
    sites_of,
    towers,
)
from packtrain.models.families.architecture import Architecture
from packtrain.models.hf.spec import ModelSpec, refusing_bad_sizes
from packtrain.models.peft.files import is_within, weight_of
from packtrain.models.peft.targets import layers_for_lora, saved_whole
from packtrain.models.seq2seq import has_own_head
from packtrain.models.trainable import Site
from packtrain.models.vision.costs import TowerCosts
from packtrain.ops.attention.paged import PAGE
from packtrain.ops.head_plan import Sizes


class Matmul(NamedTuple):
    """One of the blocks' matmuls. That of a stack of experts is one grouped matmul, with the widths of each."""

    inputs: int
    outputs: int
    is_trained: bool
    rank: int = 0  # the sum over its LoRAs
    lora_parameters: int = 0
    parts: int = 1  # how many of Hugging Face's layers it joins
    experts: int = 1
    top_k: int = 1  # the experts that a token passes through
    is_offered: bool = True  # to a new adapter and to rounding; routers and the fallback's experts are not
    is_mxfp4: bool = False  # in the files, and in memory while it is frozen
    stays_whole: bool = False  # on each tensor rank

    def copies(self, tensor_ranks: int) -> int:
        """How often so many tensor ranks together hold and compute it."""
        return tensor_ranks if self.stays_whole else 1

    @property
    def size(self) -> int:
        return self.experts * self.inputs * self.outputs

    def share_used_by(self, tokens: float) -> float:
        """The expected share of its weights that so many tokens read, if all experts are equally likely."""
        return float(1 - (1 - self.top_k / self.experts) ** tokens)

    @property
    def trained(self) -> int:
        return self.size * self.is_trained + self.lora_parameters

    @property
    def traffic(self) -> int:
        """The elements that it reads and writes for each token."""
        return self.top_k * (self.inputs + self.outputs)

    def with_lora(self, rank: int) -> "Matmul":
        rank *= self.is_offered
        size = self.experts * rank * (self.parts * self.inputs + self.outputs)
        return self._replace(is_trained=False, rank=rank * self.parts, lora_parameters=size)


class PerLayerTables(NamedTuple):
    """The embeddings besides the usual ones, as one table. They are looked up, and take part in no matmul."""

    width: int = 0
    is_trained: bool = False
    token_rows: frozenset[int] = frozenset()  # trained even if the rest is not

    @property
    def has_gradient(self) -> bool:
        return self.is_trained or bool(self.token_rows)


@dataclass(frozen=True)
class ModelSummary:
    parameters: int  # without an adapter's
    hidden: int
    vocabulary: int
    blocks: int
    matmuls: Counter[Matmul]
    is_tied: bool
    trains_embeddings: bool
    trains_head: bool
    is_adapter: bool
    is_four_bit: bool
    architecture: Architecture | None  # None on transformers' layers
    capabilities: Capabilities
    token_rows: frozenset[int] = frozenset()  # of the embeddings and the head, trained even if the rest is not
    per_layer: PerLayerTables = PerLayerTables()  # noqa: RUF009  it is immutable
    constants: int = 0  # stored with the parameters, and never trained
    router_sums: int = 0  # the columns that the router's loss adds to the residual
    class_head: int = 0  # the parameters of a classifier's head, which count as `small`; its one table counts as tied
    tower: TowerCosts | None = None  # which none of the other counts include

    @classmethod
    def of(cls, spec: ModelSpec, options: EngineOptions) -> Self:
        config, adapter, is_four_bit = spec.config, spec.adapter, spec.is_four_bit(options)
        model, sites, parameters, (embeddings, head), tables, constants, for_classes = _skeleton(spec)
        ranks, saved = {}, options.lora_modules_to_save
        if adapter is not None:
            adapter.check_against(sites, parameters.keys() - constants, (embeddings, head))
            ranks, saved = adapter.ranks, adapter.config.modules_to_save or []
        elif options.lora_r is not None:
            ranks = dict.fromkeys(layers_for_lora(sites, parameters, (embeddings, head), options), options.lora_r)
            rounded = {weight_of(name) for name, site in sites.items() if is_four_bit and not site.is_router}
            floats = {name: each for name, each in parameters.items() if name not in rounded}
            saved_whole(sites, floats, saved, (f"{embeddings}.weight", f"{head}.weight"))  # for its refusals

        def is_trained(module: str) -> bool:
            return not ranks or is_within(f"{module}.", saved)

        layers = _matmuls(model, sites, ranks, is_trained, has_mxfp4_experts=spec.has_mxfp4_experts)
        token_ids = adapter.token_ids if adapter else {}
        per_layer = PerLayerTables(
            sum(parameters[name].shape[1] for name in tables),
            any(is_trained(name.removesuffix(".weight")) for name in tables),
            frozenset(chain(*(token_ids.get(name.removesuffix(".weight"), ()) for name in tables))),
        )
        text: Any = config.get_text_config()
        table = parameters[f"{embeddings}.weight"]
        is_tied = parameters.get(f"{head}.weight") is table or bool(for_classes)
        if not (table.numel() and all(layer.size for layer in layers)):
            raise UsageError(f"{config.name_or_path} has a layer of size 0. Check its config.json.")
        trains_ends = is_trained(embeddings), is_trained(head)
        return cls(
            sum(each.numel() for each in model.parameters()),
            table.shape[-1],
            text.vocab_size,
            getattr(text, "num_hidden_layers", None) or 1,
            layers + _fallback_experts(model, text, is_trained=not ranks),
            is_tied,
            *((any(trains_ends),) * 2 if is_tied else trains_ends),
            is_adapter=bool(ranks),
            is_four_bit=is_four_bit,
            architecture=model.architecture if isinstance(model, Decoder) else None,
            capabilities=spec.capabilities(options.router_aux_loss_coef),
            token_rows=frozenset(chain(*token_ids.values())),
            per_layer=per_layer,
            constants=sum(parameters[name].numel() for name in constants),
            router_sums=_router_sums(model, layers, spec.router_option(options.router_aux_loss_coef)),
            class_head=sum(each.numel() for name, each in parameters.items() if is_inside(name, for_classes)),
            tower=TowerCosts(spec, options) if getattr(config, "vision_config", None) else None,
        )

    @classmethod
    def of_reference(cls, model: str, options: EngineOptions) -> Self:
        """For a reference model, which gets no new adapter and need not have the layers that the options name."""
        spec = ModelSpec.named(model, options.trust_remote_code)
        summary = cls.of(spec, options.model_copy(update=dict(LoraOptions()) | dict(VisionOptions())))
        return replace(summary, matmuls=Counter(each._replace(is_trained=False) for each in summary.matmuls.elements()))

    def grown(self, added: AddedTokens, markers: Iterable[int] = ()) -> Self:
        """With the added tokens, and with the `markers` whose rows an adapter trains."""
        more = (added.vocabulary - self.vocabulary) * (self.hidden * (2 - self.is_tied) + self.per_layer.width)
        return replace(
            self,
            parameters=self.parameters + more,
            vocabulary=added.vocabulary,
            token_rows=self.token_rows.union(added.trained, markers),
            per_layer=self.per_layer._replace(token_rows=self.per_layer.token_rows.union(added.trained)),
        )

    @property
    def added_rows(self) -> int:
        return len(self.token_rows)

    @property
    def table(self) -> int:
        """The size of the embeddings, and of the head."""
        return self.vocabulary * self.hidden

    @property
    def per_layer_table(self) -> int:
        return self.vocabulary * self.per_layer.width

    @property
    def trained_in_per_layer_table(self) -> int:
        return self.per_layer.width * (self.vocabulary if self.per_layer.is_trained else len(self.per_layer.token_rows))

    @property
    def in_matmuls(self) -> int:
        return sum(layer.size * count for layer, count in self.matmuls.items())

    @property
    def mixtures(self) -> int:
        """The layers with experts, each of which has two grouped matmuls."""
        return sum(count for each, count in self.matmuls.items() if each.experts > 1) // 2

    @property
    def active(self) -> int:
        """The parameters that one token uses, which are all but the experts that it did not choose."""
        return self.parameters - sum(
            round(each.size * (1 - each.share_used_by(1))) * n for each, n in self.matmuls.items()
        )

    @property
    def small(self) -> int:
        """Norms, biases and whatever else is neither a layer nor a table."""
        return max(self.parameters - self.in_matmuls - self.table * (2 - self.is_tied) - self.per_layer_table, 0)

    @property
    def trained_in_blocks(self) -> int:
        """The trained parameters other than whole embeddings and heads."""
        layers = sum(each.trained * count for each, count in self.matmuls.items())
        frozen_tables = (not self.trains_embeddings) + (not (self.trains_head or self.is_tied))
        small = self.class_head if self.is_adapter else self.small - self.constants
        return layers + small + frozen_tables * self.added_rows * self.hidden

    @property
    def trained(self) -> int:
        ends = self.table * (self.trains_embeddings + self.trains_head * (not self.is_tied))
        return self.trained_in_blocks + ends + self.trained_in_per_layer_table

    def with_lora(self, rank: int) -> Self:
        """The same model frozen, with LoRA on every linear layer."""
        matmuls = Counter(each.with_lora(rank) for each in self.matmuls.elements())
        frozen = replace(self, trains_embeddings=False, trains_head=False, is_adapter=True)
        return replace(frozen, matmuls=matmuls, per_layer=self.per_layer._replace(is_trained=False))

    def head_sizes(self, rows: int, tensor_ranks: int, itemsize: int, tiles: Any) -> Sizes:
        if labels := self.class_head // self.hidden:
            return Sizes(rows, self.hidden, labels, labels, itemsize, tiles)
        vocabulary = -(-self.vocabulary // tensor_ranks)
        trained = vocabulary if self.trains_head else min(self.added_rows, vocabulary)
        return Sizes(rows, self.hidden, vocabulary, trained, itemsize, tiles)

    def residual_bytes(self, itemsize: int) -> int:
        """For each token."""
        return self.hidden * itemsize

    def embedded_bytes(self, itemsize: int) -> int:
        """For each token, its rows of the embeddings and of the per-layer tables."""
        return (self.hidden + self.per_layer.width) * itemsize

    def entry_bytes(self, itemsize: int) -> BlockBytes:
        """Those of the stage before the blocks, if there is one."""
        return entry_bytes(self.architecture.entry if self.architecture else None, itemsize)

    def sublayers(self, tensor_ranks: int = 1) -> Counter[Sublayer]:
        """All blocks' as one rank holds them, on the meta device. A fallback model has none."""
        if tensor_ranks not in self._sublayers:
            layers = self.architecture.layers if self.architecture else ()
            held = [each for layer in layers for each in sublayers_of(layer.split(tensor_ranks))]
            by_spec = {each.spec: each for each in held}
            self._sublayers[tensor_ranks] = Counter(by_spec[each.spec] for each in held)
        return self._sublayers[tensor_ranks]

    @cached_property
    def _sublayers(self) -> dict[int, Counter[Sublayer]]:
        """By the number of tensor ranks. The planner's search asks thousands of times."""
        return {}

    @cached_property
    def _layer_counts(self) -> Counter[LayerSpec]:
        return Counter(self.architecture.layers if self.architecture else ())

    def block_bytes(self, recompute: Recompute, itemsize: int, tensor_ranks: int) -> list[BlockBytes]:
        """For each block, without LoRA's activations."""
        if self.architecture is not None:
            found = {each: block_bytes(each.split(tensor_ranks), recompute, itemsize) for each in self._layer_counts}
            first, *others = (found[layer] for layer in self.architecture.layers)
            if recompute == "offload" and self.architecture.entry is not None:  # which keeps the first block's input
                first = first._replace(saved=first.saved + self.residual_bytes(itemsize))
            return [first, *others]
        # An eager block saves each matmul's inputs, and about two tensors the size of its outputs.
        widths = sum((each.inputs + 2 * each.outputs) * each.top_k * count for each, count in self.matmuls.items())
        saved = widths / self.blocks * itemsize
        kept = self.residual_bytes(itemsize) if recompute in ("blocks", "offload") else saved
        return [BlockBytes(kept, saved / 2)] * self.blocks

    def offloaded_bytes(self, itemsize: int, tensor_ranks: int) -> set[OffloadedBytes]:
        """For each kind of block of our own decoder."""
        return {offloaded_bytes(each.split(tensor_ranks), itemsize) for each in self._layer_counts}

    @cached_property
    def recomputed_share(self) -> float:
        return fmean(map(recomputed_share, self.architecture.layers)) if self.architecture else 1

    def cache_layout(self, itemsize: int) -> CacheLayout:
        """The sampler's. A fallback model is taken to cache keys and values as wide as its residual."""
        if self.architecture is None:
            return CacheLayout({None: 2 * self.blocks * self.residual_bytes(itemsize) * PAGE})
        return CacheLayout.of(self.sublayers().elements(), itemsize)

    def mixing_flops(self, pairs: CountPairs, tensor_ranks: int = 1) -> int:
        """The forward pass's outside the matmuls, as in attention, on all ranks. The backward pass has twice that."""
        if self.architecture is None:
            return 4 * self.hidden * self.blocks * pairs(None)
        sublayers = self.sublayers(tensor_ranks).items()
        return tensor_ranks * sum(sublayer.mixing_flops(pairs) * count for sublayer, count in sublayers)

    def flops(self, tokens: int, scored: int, pairs: CountPairs) -> float:
        """What a step cannot avoid. A trained weight is in three matmuls, and a frozen one in two."""
        blocks = sum(
            ((2 + layer.is_trained) * layer.size + 3 * layer.lora_parameters) * layer.top_k // layer.experts * count
            for layer, count in self.matmuls.items()
        )
        head = 3 * self.class_head or (2 + self.trains_head) * self.table
        return 2 * (blocks * tokens + head * scored) + 3 * self.mixing_flops(pairs)


class _Skeleton(NamedTuple):
    model: Any  # on the meta device
    sites: dict[str, Site]
    parameters: dict[str, nn.Parameter]
    ends: tuple[str, str]  # the names of its embeddings and its head
    per_layer_tables: tuple[str, ...]
    constants: frozenset[str]
    class_head: tuple[str, ...]


def _skeleton(spec: ModelSpec) -> _Skeleton:
    config = copy.deepcopy(spec.config)
    if spec.why_fallback is None:
        with refusing_bad_sizes(config), torch.device("meta"):
            decoder = Decoder(config)
        names = (
            (decoder.embedding_name, decoder.head_name),
            decoder.per_layer_tables,
            decoder.constants,
            decoder.class_head,
        )
        return _Skeleton(decoder, decoder.sites(), decoder.base_parameters(), *names)
    vars(config).pop("quantization_config", None)
    outline = outline_of(config, runs_own_code=spec.runs_own_code)
    if spec.kind == "seq2seq" and has_own_head(config):
        outline.lm_head.weight = nn.Parameter(torch.empty_like(outline.lm_head.weight))
    idle = {module for tower in towers(outline).values() for module in tower.modules()}
    sites = {
        name: site._replace(is_offered=site.is_offered and site.holder not in idle)
        for name, site in sites_of(outline).items()
    }
    parameters = dict(outline.named_parameters(remove_duplicate=False))
    for name in towers(outline):  # loading frees them
        outline.set_submodule(name, nn.Identity())
    tables = per_layer_tables(outline)
    return _Skeleton(outline, sites, parameters, end_names(outline), tables, frozenset(), class_head(outline))


def _matmuls(
    model: nn.Module,
    sites: Mapping[str, Site],
    ranks: Mapping[str, int],
    is_trained: Callable[[str], bool],
    *,
    has_mxfp4_experts: bool,
) -> Counter[Matmul]:
    """Joins the sites that share a matmul. `ranks` are LoRA's, by the site's name."""
    names: dict[nn.Module, list[str]] = {}
    for name, site in sites.items():
        if site.is_offered or isinstance(model, Decoder):  # the fallback's others are in towers, which never run
            names.setdefault(site.holder, []).append(name)
    top_k, whole = top_k_by_linear(model), _whole_linears(model)

    def joined(holder: nn.Module, names: list[str]) -> Matmul:
        first = sites[names[0]]
        widths = {name: sites[name].columns.stop - sites[name].columns.start for name in names}
        lora = {name: ranks.get(name, 0) for name in names if not is_trained(name)}
        experts = first.experts or 1
        return Matmul(
            first.inputs,
            sum(widths.values()),
            is_trained(names[-1]),
            rank=sum(lora.values()),
            lora_parameters=experts * sum(rank * (first.inputs + widths[name]) for name, rank in lora.items()),
            parts=len(names),
            experts=experts,
            top_k=top_k.get(holder, 1),
            is_offered=first.is_offered,
            is_mxfp4=has_mxfp4_experts and first.experts > 0,
            stays_whole=holder in whole,
        )

    return Counter(joined(holder, some) for holder, some in names.items())


def _whole_linears(model: nn.Module) -> set[LinearBase]:
    """Those that tensor parallelism does not split."""
    if not isinstance(model, Decoder):
        return set()
    split = {linear for each in model.sublayers if not each.spec.stays_whole for linear in each.linears}
    return {each for each in model.modules() if isinstance(each, LinearBase)} - split


def _fallback_experts(model: nn.Module, config: Any, *, is_trained: bool) -> Counter[Matmul]:
    """transformers holds a block's experts in tensors of [experts, outputs, inputs]."""
    layers: Counter[Matmul] = Counter()
    if isinstance(model, Decoder):
        return layers
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3 and "expert" in name:
            experts, outputs, inputs = parameter.shape
            chosen = getattr(config, "num_experts_per_tok", None)
            top_k = min(chosen, experts) if isinstance(chosen, int) else experts
            layers[Matmul(inputs, outputs, is_trained, experts=experts, top_k=top_k, is_offered=False)] += 1
    return layers


def _router_sums(model: nn.Module, matmuls: Iterable[Matmul], option: float | None) -> int:
    if not (isinstance(model, Decoder) and model.architecture.has_router_loss):
        return 0
    is_on = router_loss_is_on(model.config.get_text_config(), option)
    return 2 * max(each.experts for each in matmuls) * is_on
