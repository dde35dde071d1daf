"""A model or an adapter, by folder or Hub name. Nothing of it is unpickled, and its code runs only if asked."""

import copy
import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from transformers import (
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from packtrain.errors import UsageError, quoted
from packtrain.models import seq2seq
from packtrain.models.added_tokens import AddedTokens, grow, read_tokens
from packtrain.models.classes import Classes, classes_of
from packtrain.models.encoder.config import is_encoder
from packtrain.models.fallback.outline import end_names, is_multimodal, keys_in_files, outline_of
from packtrain.models.families import FAMILIES, architecture_of
from packtrain.models.hf.class_head import replace_head
from packtrain.models.hf.config import SavedWeights, is_same_model, patch_config
from packtrain.models.hf.hub import config_file, fetch, fetch_weights, folder_at_hand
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
from packtrain.models.hf.spec import ModelSpec, load_config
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
from packtrain.models.peft.files import StoredAdapter

logger = logging.getLogger(__name__)

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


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
        # Not by getattr, since some keep a deprecated property that warns and gives another model's token.
        stated = {key: [vars(each).get(key) for each in configs] for key in _SPECIAL_TOKENS}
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
