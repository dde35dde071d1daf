"""A Hugging Face model folder or Hub name. No file of it is ever unpickled or run."""

import copy
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RepositoryNotFoundError
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from packtrain.errors import UsageError, first_line
from packtrain.models.decoder import Decoder
from packtrain.models.families import architecture_of, check_family
from packtrain.models.weights import StoredWeights, load_decoder
from packtrain.storage import read_json, shard_names, write_json, write_tensors

logger = logging.getLogger(__name__)

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors")


@dataclass(frozen=True)
class Pretrained:
    """All of a model but its weights, which are fetched only once the data is known to be good."""

    name: str
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    generation: dict[str, Any]  # generation_config.json

    @classmethod
    def open(cls, name: str, chat_template: str | None = None, *, any_family: bool = False) -> Self:
        """With `any_family`, the model need not be one that the decoder can load."""
        config_file = _config_file(name)
        if not any_family:
            check_family(read_json(config_file).get("model_type"), name)
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # transformers has no one type for a bad file
            raise UsageError(f"{config_file} is not valid: {first_line(error)}. Restore it from a copy.") from error
        if not any_family:
            architecture_of(config)
            if dropout := config.attention_dropout:
                logger.warning("%s sets attention_dropout to %s. packtrain uses no dropout.", name, dropout)
        tokenizer = _load_tokenizer(name)
        if chat_template is not None:
            tokenizer.chat_template = _read_template(chat_template)
        generation = _fetch(name, "generation_config.json")
        return cls(name, config, tokenizer, read_json(generation) if generation else {})

    @property
    def vocabulary(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    def length_limit(self, max_length: int | None) -> int:
        context: int | None = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if max_length and context and max_length > context:
            logger.warning("--max-length %d exceeds the model's context of %d.", max_length, context)
        if limit := max_length or context:
            return limit
        raise UsageError(f"{self.name} does not state the length of its context. Give --max-length.")

    def load(self, device: torch.device, dtype: torch.dtype) -> Decoder:
        return load_decoder(self.weights(), self.config, device, dtype)

    def weights(self) -> StoredWeights:
        return StoredWeights(self.fetch_weights(), self.config)

    def fetch_weights(self) -> Path:
        """Returns the folder that holds them."""
        weights = _fetch(self.name, "model.safetensors")
        if weights is None and (weights := _fetch(self.name, "model.safetensors.index.json")):
            for shard in shard_names(weights):
                if _fetch(self.name, shard) is None:
                    raise UsageError(f"{self.name} lacks {shard}, or it could not be downloaded. Get it again.")
        if weights is None:
            raise UsageError(
                f"{self.name} has no model.safetensors, or it could not be downloaded. Pickled weights (.bin) are "
                "never loaded: if you trust them, convert them with transformers' save_pretrained."
            )
        return weights.parent

    def save(self, folder: Path, tensors: Mapping[str, Tensor], stop_tokens: Iterable[int]) -> None:
        """Writes a folder that transformers loads. Generation will also end at `stop_tokens`."""
        write_tensors(folder, "model", tensors)
        config: Any = copy.deepcopy(self.config)
        config.dtype = next(iter(tensors.values())).dtype
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
        config.to_json_file(folder / "config.json")
        self.tokenizer.save_pretrained(folder)

        generation = {key: getattr(config, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        generation |= self.generation
        generation.pop("_from_model_config", None)  # would let config.json override this file
        stops = generation["eos_token_id"]
        stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
        if added := [token for token in sorted(stop_tokens) if token not in stops]:
            generation["eos_token_id"] = stops + added
        write_json(folder / "generation_config.json", generation)


def _fetch(name: str, filename: str) -> Path | None:
    """One of the model's files, or None if it has none of that name."""
    if Path(name).is_dir():
        return path if (path := Path(name, filename)).is_file() else None
    if Path(name).exists() or name.startswith((".", "/")) or name.count("/") > 1:
        raise UsageError(f"{name} is not a folder. Give a model's folder, or its Hugging Face name as owner/model.")
    try:
        return Path(hf_hub_download(name, filename))
    except EntryNotFoundError:
        return None
    except GatedRepoError as error:
        raise UsageError(f"{name} is gated. Accept its terms on Hugging Face, then run `hf auth login`.") from error
    except RepositoryNotFoundError:
        return None
    except Exception as error:  # a malformed name, or any failure of the network or the disk
        raise UsageError(
            f"The model {name} is not a folder here, and fetching its {filename} failed: {first_line(error)}. "
            "Check the name and the connection."
        ) from error


def _config_file(name: str) -> Path:
    if path := _fetch(name, "config.json"):
        return path
    if not Path(name).is_dir():
        raise UsageError(
            f"The model {name} is neither a folder here nor found on Hugging Face. Check the name and the "
            "connection, and run `hf auth login` if it is private."
        )
    if Path(name, "run.json").exists():
        raise UsageError(f"{name} holds an unfinished run. Finish it with --resume, or give one of its checkpoints.")
    raise UsageError(f"{name} has no config.json. Give the folder of a whole model, as save_pretrained writes it.")


def _load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    remedy = "Save the model's tokenizer beside it with save_pretrained."
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"The tokenizer of {name} cannot be loaded: {first_line(error)}. {remedy}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers builds an empty one from no files
        raise UsageError(f"{name} has no tokenizer files. {remedy}")
    return tokenizer


def _read_template(source: str) -> Any:
    if Path(source).is_file():
        try:
            return Path(source).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UsageError(f"--chat-template {source}: {first_line(error)}. Save it as UTF-8 text.") from error
    if source.endswith(".jinja") or _fetch(source, "tokenizer_config.json") is None:
        raise UsageError(f"--chat-template {source} is neither a file nor a model with a tokenizer. Check the name.")
    if template := _load_tokenizer(source).chat_template:
        return template
    raise UsageError(f"--chat-template {source} has no chat template either. Choose an instruction-tuned model.")
