"""What an encoder's config says."""

from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)

from packtrain.ops.attention.bidirectional import has_fused_kernel

_LIKE_ROBERTA = (
    *("camembert", "data2vec-text", "esm", "ibert", "longformer", "luke", "mpnet", "roberta", "roberta-prelayernorm"),
    *("xlm-roberta", "xlm-roberta-xl", "xmod"),
)
# Tested on a GPU: their layers never read a tensor's values on the host.
CAPTURABLE = ("albert", "bert", "camembert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta")


def is_capturable(config: Any) -> bool:
    is_known = config.model_type in CAPTURABLE and not hasattr(config, "auto_map")
    return is_known and has_fused_kernel(config.hidden_size // config.num_attention_heads)


def is_encoder(config: Any) -> bool:
    """Whether each token sees the whole text. Some such families can also be set up as decoders."""
    mappings = MODEL_FOR_MASKED_LM_MAPPING_NAMES, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    is_causal = any(getattr(config, key, False) for key in ("is_encoder_decoder", "is_decoder", "causal"))
    return not is_causal and all(config.model_type in mapping for mapping in mappings)


def first_position(config: Any) -> int:
    """RoBERTa and its like give the padding token the position of its id, and count the others from there."""
    return config.pad_token_id + 1 if config.model_type in _LIKE_ROBERTA and config.pad_token_id is not None else 0
