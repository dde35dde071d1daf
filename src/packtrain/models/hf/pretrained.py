"""A model or an adapter, by folder or Hub name. Nothing of it is unpickled, and its code runs only if asked."""

import copy
import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from packtrain.config.engine import EngineOptions
from packtrain.errors import UsageError, first_line, quoted
from packtrain.models import seq2seq
from packtrain.models.added_tokens import AddedTokens, grow, read_tokens
from packtrain.models.capabilities import Capabilities, decoder_capabilities, fallback_capabilities
from packtrain.models.classes import Classes, classes_of, classifier_config
from packtrain.models.encoder.config import first_position, is_encoder
from packtrain.models.fallback.outline import end_names, is_multimodal, keys_in_files, outline_of
from packtrain.models.families import FAMILIES, architecture_of, unimplemented_setting
from packtrain.models.hf.class_head import replace_head
from packtrain.models.hf.config import SavedWeights, is_same_model, patch_config
from packtrain.models.hf.hub import commit_of, config_file, fetch, fetch_weights, folder_at_hand
from packtrain.models.hf.padding import choose_padding
from packtrain.models.hf.reading import (
    CONFIG,
    GENERATION,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Files,
    code_named_by,
    only,
    read_files,
    set_settings,
    settings_in,
    write_files,
)
from packtrain.models.hf.tokenizer import load_tokenizer, replace_template
from packtrain.models.hf.tokenizer_files import (
    inherit,
    is_rewritten,
    patch_added_tokens,
    patch_class,
    patch_class_settings,
    patch_special_tokens,
    patch_template,
)
from packtrain.models.hf.weight_files import WeightFiles
from packtrain.models.kinds import Kind, wrong_kind
from packtrain.models.peft.classifier import config_with_head_of, without_head
from packtrain.models.peft.experts import read_experts
from packtrain.models.peft.files import ADAPTER_CONFIG, StoredAdapter, loads_in_four_bits
from packtrain.models.peft.names import forget_unused, match_names
from packtrain.models.peft.record import LINEARS_IN_4_BITS
from packtrain.models.quantisation import stored_format
from packtrain.storage.files import read_json

logger = logging.getLogger(__name__)

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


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
        if self.kind == "seq2seq" or is_encoder(self.config):
            return Capabilities()
        # Only running a model's own code could show that it shares prefixes.
        if self.runs_own_code:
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


@dataclass(frozen=True, kw_only=True)
class Pretrained(ModelSpec):
    """All of a model but its weights, which are fetched only once the data is known to be good."""

    tokenizer: PreTrainedTokenizerBase
    files: Files  # all but the tensors, with the template and the added tokens of `tokenizer`
    added: AddedTokens

    @classmethod
    def open(
        cls,
        name: str,
        *,
        chat_template: str | None = None,
        add_tokens: str | None = None,
        trust_remote_code: bool = False,
        for_adapter: bool = False,
    ) -> Self:
        spec = ModelSpec.named(name, trust_remote_code)
        adapter, base, commit = spec.adapter, spec.base, spec.commit
        own_commit = adapter.commit if adapter else commit
        has_tokenizer = base == name or any(fetch(name, each, own_commit) for each in (TOKENIZER_CONFIG, TOKENIZER))
        holder = (name, own_commit) if has_tokenizer else (base, commit)
        tokenizer = load_tokenizer(*holder, trust_remote_code)
        if spec.kind == "seq2seq":
            seq2seq.check_tokenizer(tokenizer, name)
        files = read_files(base, commit, config_file(base, commit).parent)  # loading the tokenizer may fetch some
        if adapter is not None:
            own = read_files(adapter.name, adapter.commit, adapter.folder)
            own.pop(CONFIG, None)
            files = inherit(own, files, tokenizer) if has_tokenizer else files | only(own, [GENERATION])
        if is_encoder(spec.config) and tokenizer.is_fast:
            patch_class_settings(files, tokenizer, spec.config)
        if chat_template is not None:
            if replace_template(tokenizer, chat_template):
                patch_template(files, tokenizer)
        elif isinstance(tokenizer.chat_template, str) and not tokenizer.chat_template.strip():
            logger.warning("%s has an empty chat template, so none is used. --chat-template gives another.", name)
            tokenizer.chat_template = None
        added = AddedTokens(_vocabulary(spec.config, adapter, spec.runs_own_code))
        if adapter is not None:
            _check_tokens(adapter, spec.config, None if has_tokenizer else len(tokenizer), added.vocabulary)
        if add_tokens is not None:
            added = grow(tokenizer, read_tokens(add_tokens), added.vocabulary, fill=for_adapter or bool(adapter))
            if added.new:
                patch_added_tokens(files, tokenizer)
        return cls(**vars(spec), tokenizer=tokenizer, files=files, added=added)

    def with_classes(self, classes: Classes) -> Self:
        """Also gives its config and its tokenizer one pad token, so that the result takes padded batches."""
        model, tokenizer = super().with_classes(classes), self.tokenizer
        config, files = copy.deepcopy(model.config), dict(self.files)
        config.get_text_config().pad_token_id = padding = choose_padding(config, tokenizer, self.name)
        if tokenizer.pad_token_id != padding:
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding)
            patch_special_tokens(files, {"pad_token": tokenizer.pad_token})
        return replace(model, config=config, tokenizer=tokenizer, files=files)

    def restored_from(self, base: str) -> Self:
        """Restores the files of `base` that `save_pretrained` rewrote or left out, if that model is still on disk."""
        folder = folder_at_hand(base) if self.adapter is None and is_rewritten(self.files) else None
        if folder is None:
            return self
        try:
            original = read_files(str(folder), None, folder)
            config = load_config(str(folder), trust=False)[0]
        except UsageError:  # the model is whole without it
            return self
        if is_rewritten(original) or not is_same_model(config, self.config):
            return self
        patch_config(original, config, SavedWeights(self.config, torch.float32))  # a save sets the type again
        own = {name: content for name, content in self.files.items() if name != CONFIG}
        return replace(self, files=inherit(own, original, self.tokenizer))

    @cached_property
    def generation(self) -> dict[str, Any]:
        return settings_in(self.files, GENERATION)

    @property
    def vocabulary(self) -> int:
        return self.added.vocabulary

    @property
    def end_tokens(self) -> list[int]:
        """The EOS tokens at which transformers would stop generating."""
        ends = self._generation_settings()["eos_token_id"]
        return ends if isinstance(ends, list) else [] if ends is None else [ends]

    @property
    def forced_first_token(self) -> int | None:
        """What transformers makes an encoder-decoder model write first. Older files state it in config.json."""
        stated = self.generation if GENERATION in self.files else settings_in(self.files, CONFIG)
        token = stated.get("forced_bos_token_id")
        if token is not None and not (isinstance(token, int) and 0 <= token < self.vocabulary):
            raise UsageError(f"{self.name} sets forced_bos_token_id to {quoted(token)}. Make it a token's id.")
        return token

    @property
    def stop_texts(self) -> list[str]:
        """The `stop_strings` of generation_config.json, which may be one string or a list."""
        stated = self.generation.get("stop_strings") or []
        texts = [stated] if isinstance(stated, str) else stated
        if not isinstance(texts, list) or not all(isinstance(text, str) and text for text in texts):
            raise UsageError(
                f"The {GENERATION} of {self.name} sets stop_strings to {quoted(stated)}. Make it a list of "
                "strings that are not empty, or remove it."
            )
        return texts

    def _generation_settings(self) -> dict[str, Any]:
        """As in transformers, a composite model's own special tokens come before those of its text part."""
        configs = self.config, self.config.get_text_config()
        stated = {key: [getattr(each, key, None) for each in configs] for key in _SPECIAL_TOKENS}
        return {key: text if own is None else own for key, (own, text) in stated.items()} | self.generation

    def stored_names(self, keys: Iterable[str]) -> tuple[dict[str, str], tuple[str, str]]:
        """Returns the key among the base's `keys` for each parameter's name, and the names of embeddings and head."""
        if self.why_fallback:
            outline = outline_of(self.config, runs_own_code=self.runs_own_code)
            found = keys_in_files(outline, keys)
            return seq2seq.with_shared(outline, found) if self.kind == "seq2seq" else found, end_names(outline)
        architecture = architecture_of(self.config)
        embeddings, head = architecture.end_names
        return architecture.keys_by_name(keys), (embeddings, "" if self.classes else head)

    def fetch_weights(self) -> Path:
        """Returns the folder that holds the base model's weights, downloading them if need be."""
        return fetch_weights(self.base, self.commit)

    def weight_files(self, seed: int = 0) -> WeightFiles:
        """The base model's tensors, under their keys in its files. Those in MXFP4 or FP8 appear dequantised.

        A new head appears in place of the stored one, drawn from the `seed`.
        """
        files = WeightFiles(self.fetch_weights(), self.config)
        if self.has_new_head:
            replace_head(files, self.config, seed, is_native=not self.why_fallback, runs_own_code=self.runs_own_code)
        return files

    @cached_property
    def base_fingerprint(self) -> str:
        return self.weight_files().fingerprint()

    def write_files(self, folder: Path, weights: SavedWeights | None, stops: Collection[int | str] = ()) -> None:
        """Writes a result's config, tokenizer and code files. Call it after the tensors and an adapter's config.

        `weights` is None for an adapter. Generation will also end at `stops`, which are tokens or plain text.
        """
        write_files(folder, self.result_files(weights, stops))

    def result_files(self, weights: SavedWeights | None, stops: Collection[int | str] = ()) -> Files:
        files = {name: content for name, content in self._loadable_files.items() if not name.endswith(".py")}
        if weights is None:
            files.pop(CONFIG, None)
        else:
            patch_config(files, self.config, weights)
        if self.classes is None:
            self._patch_stops(files, stops)
        else:
            files.pop(GENERATION, None)
        return files | code_named_by(files, self.files.get)

    @cached_property
    def _loadable_files(self) -> Files:
        """The files with a tokenizer class that gives our ids. Lazy, since finding it reloads the tokenizer."""
        files = dict(self.files)
        patch_class(files, self.tokenizer, self.config)
        return files

    def _patch_stops(self, files: Files, stops: Collection[int | str]) -> None:
        changes: dict[str, Any] = {}
        if tokens := sorted({stop for stop in stops if isinstance(stop, int)} - set(self.end_tokens)):
            changes["eos_token_id"] = self.end_tokens + tokens
        if texts := sorted({stop for stop in stops if isinstance(stop, str)} - set(self.stop_texts)):
            changes["stop_strings"] = self.stop_texts + texts
        if changes or GENERATION not in files:
            settings = self._generation_settings() | changes
            settings.pop("_from_model_config", None)  # would let config.json override this file
            set_settings(files, GENERATION, settings)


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


def config_json(config: PreTrainedConfig, dtype: torch.dtype) -> bytes:
    """The config.json for a model that was built in memory, and so has no file to patch."""
    saved: Any = copy.deepcopy(config)
    for each in (saved, *(getattr(saved, key, None) for key in saved.sub_configs)):
        if each is not None:
            each.dtype = dtype
    # A multimodal class stays, since it decides the names of the modules.
    is_plain = not (hasattr(saved, "auto_map") or is_multimodal(saved) or classes_of(saved))
    if saved.model_type in FAMILIES and is_plain:
        saved.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[saved.model_type]]
    return str(saved.to_json_string()).encode()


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
        config = AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=trust)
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


def _vocabulary(config: PreTrainedConfig, adapter: StoredAdapter | None, runs_own_code: bool) -> int:
    """The vocabulary's size with the adapter. PEFT stores resized embeddings whole, and packtrain only the new rows."""
    size = int(config.get_text_config().vocab_size)
    if adapter is None:
        return size
    if adapter.whole:
        ends = (f"{module}.weight" for module in end_names(outline_of(config, runs_own_code=runs_own_code)))
        size = next(((*adapter.places[name].shape, size)[0] for name in ends if name in adapter), size)
    ids = {token for some in adapter.token_ids.values() for token in some}
    if (stop := max(ids, default=0) + 1) > size and not ids.issuperset(range(size, stop)):
        raise adapter.error(f"it grows the vocabulary from {size} to {stop}, and lacks some of the new rows")
    return max(size, stop)


def _check_tokens(adapter: StoredAdapter, config: Any, base_tokens: int | None, vocabulary: int) -> None:
    """Refuses an adapter that lacks rows or tokens. `base_tokens` is the base tokenizer's size, if that one is used."""
    listed, text = adapter.config.trainable_token_indices, config.get_text_config()
    is_tied = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
    if listed and len(adapter.token_ids) < (len(listed) if isinstance(listed, dict) and not is_tied else 1):
        raise adapter.error("it lacks the rows of some of its trainable_token_indices")
    highest = max((token for some in adapter.token_ids.values() for token in some), default=0)
    if base_tokens is not None and (highest >= base_tokens or vocabulary > max(text.vocab_size, base_tokens)):
        raise UsageError(
            f"{adapter.name} adds tokens, and has no tokenizer. Put the one it was trained with beside it."
        )
