"""What is known of an encoder-decoder model before its weights are loaded."""

from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

from packtrain.config.engine import EngineOptions
from packtrain.errors import UsageError
from packtrain.models.peft.files import StoredAdapter, is_within

USUAL_LENGTH = 512  # T5 has no limit on positions, and was pretrained on so many
# PEFT would copy such a table under one of its names, and leave the others as they were.
_NO_TABLES = "an encoder-decoder model's adapter cannot hold its embeddings or its head"


def is_seq2seq(config: Any) -> bool:
    """BART's decoder alone is a causal model, and some models that hear or see load by the same auto class."""
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    is_listed = config.model_type in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    return bool(config.is_encoder_decoder) and is_listed and not is_classifier


def start_token(config: Any, name: str) -> int:
    """The decoder's first input."""
    token = getattr(config, "decoder_start_token_id", None)
    if token is None and config.get_text_config() is not config:  # T5Gemma
        token = config.get_text_config().bos_token_id
    if not isinstance(token, int):
        raise UsageError(f"{name} states no decoder_start_token_id. Set it in its config.json.")
    return token


def has_own_head(config: Any) -> bool:
    """Whether the files hold a head of its own. transformers calls every T5 tied until it has read them."""
    return config.model_type == "mt5" or not getattr(config, "scale_decoder_outputs", True)


def with_shared(outline: Any, keys: dict[str, str]) -> dict[str, str]:
    """`keys` are the files', by parameter. They may hold the shared embeddings under any one of its names."""
    parameters = outline.named_parameters(remove_duplicate=False)
    names = [name for name, each in parameters if each is outline.get_input_embeddings().weight]
    stored = [keys[name] for name in names if name in keys]
    return dict.fromkeys(names, stored[0]) | keys if stored else keys


def check_tokenizer(tokenizer: PreTrainedTokenizerBase, name: str) -> None:
    if not {"src_lang", "tgt_lang"}.isdisjoint(tokenizer.init_kwargs):
        raise UsageError(
            f"{name} marks its source and its target with language codes, which packtrain does not write. Choose a "
            "model without them, such as T5, mT5 or BART."
        )


def check_tables(outline: Any, options: EngineOptions, adapter: StoredAdapter | None) -> None:
    """Refuses options that would change the embeddings or the head in a way that the result cannot hold."""
    remedy = "Leave it out, or train all the weights"
    if name := next((each for each in _tables(outline) if is_within(each, options.lora_modules_to_save)), None):
        raise UsageError(f"--lora-modules-to-save names {name}, and {_NO_TABLES}. {remedy}.")
    if options.add_tokens and (adapter is not None or options.lora_r is not None):
        raise UsageError(f"--add-tokens needs new rows, and {_NO_TABLES}. {remedy}.")
    if options.add_tokens and (outline.config.sub_configs or hasattr(outline.config, "decoder_vocab_size")):
        raise UsageError("This model has a vocabulary for each of its two stacks. Leave out --add-tokens.")


def check_adapter(outline: Any, adapter: StoredAdapter) -> None:
    modules = tuple(name.removesuffix("weight") for name in _tables(outline))
    if name := next((name for name in adapter if name.startswith(modules)), None):
        raise adapter.error(f"it holds {name}, and in packtrain {_NO_TABLES}")


def _tables(outline: Any) -> list[str]:
    """The embeddings' weight under each of its names, and the head's."""
    ends = outline, outline.get_encoder(), outline.get_decoder()
    tables = {outline.get_output_embeddings().weight, *(each.get_input_embeddings().weight for each in ends)}
    return [name for name, each in outline.named_parameters(remove_duplicate=False) if each in tables]
