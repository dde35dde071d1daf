"""What all models on transformers' layers share: loading, LoRA, activation checkpointing and the files' layout."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import BitsAndBytesConfig, GradientCheckpointingLayer

from packtrain.config.engine import EngineOptions, Recompute
from packtrain.errors import UsageError, first_line
from packtrain.layers.four_bit import bnb_settings, check_hf_widths
from packtrain.layers.lora import Lora
from packtrain.models.fallback.file_layout import file_layout
from packtrain.models.fallback.outline import (
    KeyReader,
    class_head,
    end_names,
    outline_of,
    per_layer_tables,
    sites_of,
    towers,
)
from packtrain.models.fallback.probing import Probes, dropout_rates
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.weight_files import WeightFiles
from packtrain.models.hf.weights import mismatch, some_of
from packtrain.models.trainable import NamedSlice, Site, TrainableModel

logger = logging.getLogger(__name__)

_MAMBA_TYPES = {"falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h"}


class TransformersModel(TrainableModel):
    """A subclass runs the model on a batch. Its constructor calls `examine`."""

    def __init__(self, hf_model: Any, name: str) -> None:
        super().__init__(hf_model.config)
        self.hf_model, self._name, self._recomputes = hf_model, name, False

    def examine(self, probes: Probes) -> None:
        """Turns dropout off, runs the checks, finds the blocks, and freezes whatever text does not reach."""
        hf_model = self.hf_model
        self.embedding_name, self.head_name = end_names(hf_model)
        self.class_head = class_head(hf_model)
        self.per_layer_tables, self._key_reader = per_layer_tables(hf_model), KeyReader(hf_model)
        for _, module, attribute in (rates := list(dropout_rates(hf_model))):
            setattr(module, attribute, 0.0)
        hf_model.train()  # some models take shortcuts otherwise, with no gradient
        if not probes.is_free_of_noise():
            hf_model.eval()
        probes.run()
        if rates:
            logger.warning("%s has dropout in its config. packtrain uses no dropout.", self._name)
        for reason in probes.reasons:
            logger.warning("%s trains more slowly: %s.", self._name, reason)

        self._called, self._reached = probes.usage()
        self._idle_towers = [each for each in towers(hf_model).values() if self._called.isdisjoint(each.modules())]
        self.blocks = [each for each in hf_model.modules() if each in self._called and _is_block(hf_model, each)]
        # Which experts a few tokens reach is chance, so all of a block counts.
        self._in_blocks = {module for block in self.blocks for module in block.modules()}
        used = self._reached | {each for block in self.blocks for each in block.parameters()}
        for parameter in hf_model.parameters():
            parameter.data = parameter.data.contiguous()
            if parameter not in used:
                parameter.requires_grad_(False)

    @contextmanager
    def generating(self) -> Iterator[Any]:
        """Gives the transformers model, which keeps a cache only outside training."""
        self.noise.dropout_keys, was_training = None, self.hf_model.training
        try:
            with quiet():
                yield self.hf_model.eval()
        finally:
            self.hf_model.train(was_training)

    def set_recomputation(self, level: Recompute) -> None:
        """Activation checkpointing of whole blocks. At other levels the model's layers decide what they keep."""
        recomputes = level in ("blocks", "offload")  # a teacher or a reward model gets the trained model's level
        if self._recomputes == recomputes:
            return
        self._recomputes = recomputes
        if self._recomputes and not self.blocks:
            logger.warning("%s does not show its blocks, so they cannot be recomputed.", self._name)
        for block in self.blocks:
            block.forward = partial(self._recomputed, block.forward) if self._recomputes else block.forward.args[0]

    def _recomputed(self, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        dropout_keys = self.noise.dropout_keys

        def run(*arguments: Any) -> Any:
            self.noise.dropout_keys = dropout_keys  # by the backward pass, another sequence has run
            return forward(*arguments, **keywords)

        if not torch.is_grad_enabled():
            return run(*arguments)
        # A capture cannot read the generator's state, and the models that have graphs draw nothing.
        return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=self.graphs is None)

    def sites(self) -> dict[str, Site]:
        sites = {}
        for name, site in sites_of(self.hf_model).items():
            module = site.holder
            if module not in self._called and module.weight in self._reached:
                continue  # the model reads its weight without calling it, and would pass its LoRA by
            is_used = module in self._called or module in self._in_blocks
            peft_refuses = self.config.model_type in _MAMBA_TYPES and name.endswith(".out_proj")
            sites[name] = site._replace(is_offered=site.is_offered and is_used and not peft_refuses)
        return sites

    def attach(self, holder: nn.Module, lora: Lora) -> None:
        is_in_tower = any(self.in_vision_tower(name) for name, each in self.hf_model.named_modules() if each is holder)
        lora.hook_into(holder, (lambda _: None) if is_in_tower else partial(self._dropout_keys, holder))

    def _dropout_keys(self, holder: nn.Module, rows: int) -> Tensor | None:
        """Those of the rows that a linear layer is given."""
        return self.noise.dropout_keys

    def resize_vocabulary(self, size: int) -> None:
        before = {name: each.shape for name, each in self.hf_model.state_dict().items()}
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            self.hf_model.resize_token_embeddings(size, mean_resizing=False)
        ours = self.vocabulary_parameters()
        changed = {each.data_ptr() for name, each in self.hf_model.state_dict().items() if each.shape != before[name]}
        if len(ours) < (1 if self.class_head else 2) or changed != {each.data_ptr() for each in ours.values()}:
            raise UsageError(f"{self._name} keeps its tokens in unusual tensors, so none can be added to it.")

    def untie(self) -> None:
        head = self.hf_model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach().clone())

    def base_slices(self) -> Iterator[NamedSlice]:
        embeddings = f"{self.embedding_name}.weight"
        parameters = dict(self.hf_model.named_parameters(remove_duplicate=False))
        for name, parameter in ({embeddings: parameters[embeddings]} | parameters).items():
            if ".lora." not in name:
                yield NamedSlice(name, parameter, slice(0, len(torch.atleast_1d(parameter))))

    def prepare_for_sharding(self) -> None:
        """Lets go of the whole parameters. A subclass also makes all ranks run the same blocks equally often."""
        self._reached = set()

    def stored_buffers(self) -> dict[str, Tensor]:
        return {
            name: each
            for name, each in self.hf_model.state_dict(keep_vars=True).items()
            if not isinstance(each, nn.Parameter)
        }

    def drop_towers(self) -> None:
        """Frees the weights that only images or sound would reach, unless they are trained."""
        in_use = (
            set() if self.vision is None or self.vision.is_frozen else dict(self.vision.tower.named_parts()).values()
        )
        for tower in set(self._idle_towers).difference(in_use):
            for module in tower.modules():
                for name, parameter in list(module.named_parameters(recurse=False)):
                    if not parameter.requires_grad:
                        module.register_parameter(name, None)
                for name, _ in list(module.named_buffers(recurse=False)):
                    module.register_buffer(name, None)

    def follow_files(self, files: WeightFiles) -> None:
        """Notes how to save the model in the form of the `files` that it was loaded from."""
        self.file_layout = file_layout(self.hf_model, self._key_reader, files)


def _is_block(hf_model: Any, module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in (hf_model._no_split_modules or ())


@contextmanager
def quiet() -> Iterator[None]:
    """Silences transformers' warnings and progress bars. packtrain reports mismatched weights itself."""
    level, has_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
        if has_bars:
            transformers.logging.enable_progress_bar()


def load_hf_model(loader: Any, source: Pretrained, config: Any, options: EngineOptions, like: Tensor) -> Any:
    """Loads with the auto class `loader`, in `like`'s dtype and on its device. Refuses files that do not match."""
    files = source.weight_files(options.seed)  # names a damaged file
    # A config may name kernels to download and run. SDPA ignores a softcap.
    has_softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    config._attn_implementation, config._experts_implementation = "eager" if has_softcap else None, None
    quantised = {}
    if hasattr(config, "quantization_config"):
        config.quantization_config["bnb_4bit_compute_dtype"] = str(like.dtype).removeprefix("torch.")
    elif options.load_in_4bit:
        head = class_head(outline_of(config, runs_own_code=source.runs_own_code)) if source.classes else ()
        unrounded = {"llm_int8_skip_modules": list(head)} if head else {}
        quantised["quantization_config"] = BitsAndBytesConfig(**bnb_settings(like.dtype), **unrounded)
    with quiet():
        try:
            loaded: Any = loader.from_pretrained(
                source.base,
                revision=source.commit,
                config=config,
                dtype=like.dtype,
                device_map=like.device,
                use_safetensors=True,
                use_kernels=False,  # or transformers may download kernels from the Hub, and run them
                trust_remote_code=source.runs_own_code,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **quantised,
            )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise mismatch(source.base, f"transformers cannot load it ({first_line(error)})") from error
        hf_model, report = loaded
        new = _start_head(hf_model, files) if source.has_new_head else set()
        if names := set(report["missing_keys"]) - new:
            raise mismatch(source.base, f"the weights lack {some_of(names)}")
        if names := {name for name, *_ in report["mismatched_keys"]} - new:
            raise mismatch(source.base, f"{some_of(names)} has another shape than the config says")
        if (names := set(report["unexpected_keys"])) and not source.has_new_head:  # or they are its old head
            logger.warning("%s: the model has no use for %s, which is saved as it is.", source.base, some_of(names))
        check_hf_widths(hf_model, source.base, skipped=towers(hf_model))
        hf_model.generation_config = transformers.GenerationConfig()  # its settings must not reach our sampling
    return hf_model


def _start_head(hf_model: Any, files: WeightFiles) -> set[str]:
    """Gives a classifier the new head that the `files` show, and returns its parameters' names."""
    head = {name: each for name, each in hf_model.named_parameters() if name in files.added}
    for name, parameter in head.items():
        files.chunked(name).copy_into(parameter.data)
    return set(head)
