"""What a model's config and its adapter say. Its code runs only if asked."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    PreTrainedConfig,
)

from packtrain.config.engine import EngineOptions
from packtrain.errors import UsageError, first_line, quoted
from packtrain.models import seq2seq
from packtrain.models.capabilities import Capabilities, decoder_capabilities, fallback_capabilities
from packtrain.models.classes import Classes, classes_of, classifier_config
from packtrain.models.encoder.config import first_position, is_capturable, is_encoder
from packtrain.models.fallback.outline import is_multimodal, outline_of
from packtrain.models.families import architecture_of, unimplemented_setting
from packtrain.models.hf.hub import commit_of, config_file, fetch
from packtrain.models.hf.mirror import local_folder
from packtrain.models.kinds import Kind, wrong_kind
from packtrain.models.peft.classifier import config_with_head_of, without_head
from packtrain.models.peft.experts import read_experts
from packtrain.models.peft.files import ADAPTER_CONFIG, StoredAdapter, loads_in_four_bits
from packtrain.models.peft.names import forget_unused, match_names
from packtrain.models.peft.record import LINEARS_IN_4_BITS
from packtrain.models.quantisation import stored_format
from packtrain.storage.files import read_json

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSpec:
    """What a model's config and its adapter say, which is enough to plan a job."""

    config: PreTrainedConfig
    name: str = "this model"
    base: str = "this model"  # where the config and the weights are: `name`, unless that is an adapter
    adapter: StoredAdapter | None = None
    runs_own_code: bool = False
    commit: str | None = None  # of `base`, if that is on Hugging Face
    rounds_only_linears: bool = False  # and no experts, as when its adapter was trained in 4 bits
    has_new_head: bool = False  # whether it is a classifier whose head is not in the files of `base`

    @staticmethod
    def named(name: str, trust_remote_code: bool = False) -> "ModelSpec":
        adapter = StoredAdapter(name) if fetch(name, ADAPTER_CONFIG) else None
        base = adapter.find_base() if adapter else name
        config, runs_own_code, commit = load_config(base, trust_remote_code)
        if has_new_head := adapter is not None and adapter.config.task_type == "SEQ_CLS":
            config = config_with_head_of(adapter, config)
        is_native = not runs_own_code and unimplemented_setting(config) is None
        with refusing_bad_sizes(config):
            architecture = architecture_of(config) if is_native else None  # which refuses settings that cannot work
        if adapter is not None:
            if architecture is not None:
                forget_unused(adapter, architecture.unused)
            read_experts(adapter, config, runs_own_code=runs_own_code)
            match_names(adapter, config, runs_own_code=runs_own_code)
            if seq2seq.is_seq2seq(config):
                seq2seq.check_adapter(outline_of(config, runs_own_code=False), adapter)
        rounds_only_linears = adapter is not None and adapter.record.base_precision == LINEARS_IN_4_BITS
        return ModelSpec(config, name, base, adapter, runs_own_code, commit, rounds_only_linears, has_new_head)

    @property
    def kind(self) -> Kind:
        if seq2seq.is_seq2seq(self.config):
            return "seq2seq"
        if self.classes is not None:
            return "classifier"
        return "encoder" if is_encoder(self.config) and not self.runs_own_code else "causal"

    def require(self, job: str, *kinds: Kind) -> None:
        if self.kind not in kinds:
            raise wrong_kind(self.name, self.kind, job, kinds)

    @property
    def classes(self) -> Classes | None:
        return classes_of(self.config)

    def with_classes(self, classes: Classes) -> Self:
        """The model as a classifier. It keeps its head if that is for these classes, and otherwise gets a new one."""
        if classes == self.classes:
            return self
        if self.classes is not None:
            logger.warning("%s has a head for %s. It gets a new one, for %s.", self.name, self.classes, classes)
        adapter = None if self.adapter is None else without_head(self.adapter)
        config = classifier_config(self.config, classes, self.name)
        return replace(self, config=config, adapter=adapter, has_new_head=True)

    def router_option(self, given: float | None) -> float | None:
        """--router-aux-loss-coef. transformers' classifiers have no router loss, whatever their config says."""
        return 0.0 if given is None and self.classes else given

    @cached_property
    def why_fallback(self) -> str | None:
        """What keeps the model off our own decoder, if anything."""
        reason = "code of its own" if self.runs_own_code else unimplemented_setting(self.config)
        if reason is None and self.rounds_only_linears and architecture_of(self.config).has_experts:
            return "an adapter that was trained in 4 bits with unrounded experts"
        if reason is None and self.adapter is not None:
            return architecture_of(self.config).obstacle_in(self.adapter)
        return reason

    def capabilities(self, router_coefficient: float | None = None) -> Capabilities:
        if self.why_fallback is None:
            return decoder_capabilities(self.config)
        if is_encoder(self.config):
            return Capabilities(cuda_graphs=is_capturable(self.config))
        # Only running a model's own code could show that it shares prefixes.
        if self.kind == "seq2seq" or self.runs_own_code:
            return Capabilities()
        return fallback_capabilities(self.config, self.router_option(router_coefficient))

    def is_four_bit(self, options: EngineOptions) -> bool:
        """Whether it is stored or loaded in bitsandbytes' 4 bits. Refuses a format that cannot be read."""
        self.check_format()
        return stored_format(self.config) == "bitsandbytes" or loads_in_four_bits(options, self.adapter)

    @property
    def has_mxfp4_experts(self) -> bool:
        """Whether its files hold the experts in MXFP4. They stay so wherever they are frozen."""
        return stored_format(self.config) == "mxfp4"

    def check_format(self) -> None:
        stored, remedy = stored_format(self.config), "Give the unquantised model; --load-in-4bit makes it small."
        if stored == "unknown":
            raise UsageError(
                f"{self.base} has a quantization_config other than FP8 with block scales, gpt-oss's MXFP4 and "
                f"bitsandbytes' 4 bits, and cannot be read. {remedy}"
            )
        if stored in ("mxfp4", "fp8") and self.why_fallback is not None:
            raise UsageError(
                f"{self.base} has a quantization_config for {stored.upper()}, which only packtrain's own decoder "
                f"reads, and it has {self.why_fallback}, which that lacks. {remedy}"
            )

    def check_trainable(self, options: EngineOptions) -> None:
        if self.is_four_bit(options) and self.adapter is None and options.lora_r is None:
            raise UsageError("Weights in 4 bits cannot be trained. Add --lora-r, such as --lora-r 16, for an adapter.")
        if self.kind == "seq2seq" and (options.add_tokens or options.lora_modules_to_save):
            seq2seq.check_tables(outline_of(self.config, runs_own_code=False), options, self.adapter)

    def length_limit(self, max_length: int | None) -> int:
        context = _context(self.config) or (seq2seq.USUAL_LENGTH if self.kind == "seq2seq" else None)
        if max_length and context and max_length > context:
            if position_limit(self.config):
                raise UsageError(f"{self.name} has only {context} positions. Give --max-length {context} or less.")
            logger.warning("--max-length %d exceeds the model's context of %d.", max_length, context)
        if limit := max_length or context:
            return limit
        raise UsageError(f"{self.name} does not state the length of its context. Give --max-length.")


@contextmanager
def refusing_bad_sizes(config: PreTrainedConfig) -> Iterator[None]:
    """Around building a model's parts, which fails in torch on a negative size, say."""
    try:
        yield
    except (RuntimeError, ArithmeticError) as error:
        raise UsageError(f"{config.name_or_path}: {first_line(error)}. Check its config.json.") from error


def _context(config: PreTrainedConfig) -> int | None:
    text = config.get_text_config()
    lengths = (getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len", "max_target_positions"))
    context = next((length for length in lengths if isinstance(length, int) and length > 0), None)
    return context - first_position(config) if context and is_encoder(config) else context


def position_limit(config: PreTrainedConfig) -> int | None:
    """The hard limit on positions, if any. RoPE extends past the context; learned position embeddings do not."""
    return None if getattr(config.get_text_config(), "rope_parameters", None) else _context(config)


def load_config(name: str, trust: bool) -> tuple[PreTrainedConfig, bool, str | None]:
    """Returns the config, whether the model runs remote code, and the Hub commit that was read."""
    path = config_file(name)
    written, commit = read_json(path), commit_of(name, path)
    kind, classes = written.get("model_type"), written.get("auto_map")
    has_code = isinstance(classes, dict) and "AutoModelForCausalLM" in classes
    is_known = isinstance(kind, str) and kind in CONFIG_MAPPING
    if has_code and not is_known and not trust:
        raise UsageError(f"{name} comes with Python code of its own. If you trust that code, add --trust-remote-code.")
    if not has_code and not is_known:
        raise UsageError(f"{path} has model type {quoted(kind)}, which is not known. Try a newer transformers.")
    if "transformers_weights" in written:
        raise UsageError(f"{path} names a weights file of its own. Save the model again with save_pretrained.")
    try:
        config = AutoConfig.from_pretrained(local_folder(name), revision=commit, trust_remote_code=trust)
    except Exception as error:  # transformers has no one type for a bad file
        raise UsageError(f"{path} is not valid: {first_line(error)}. Restore it from a copy.") from error
    if config.is_encoder_decoder and classes_of(config):
        raise UsageError(
            f"{name} is a classifier on an encoder-decoder model, which packtrain does not run. Choose one on an "
            "encoder such as BERT, or on a causal language model."
        )
    writes_text = (has_code and trust) or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or is_multimodal(config)
    if (config.is_encoder_decoder or not writes_text) and not (seq2seq.is_seq2seq(config) or is_encoder(config)):
        raise UsageError(
            f"{name} has model type {kind!r}, and is not a causal language model. Choose one that "
            "AutoModelForCausalLM, AutoModelForImageTextToText or AutoModelForSeq2SeqLM loads, and that reads text, "
            "or an encoder such as BERT."
        )
    if not isinstance(getattr(config.get_text_config(), "vocab_size", None), int):
        raise UsageError(f"{path} states no vocab_size. Choose a model that reads and writes text tokens.")
    return config, has_code and trust, commit
