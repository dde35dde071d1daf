"""The format in which a model's files hold its weights, as the `quantization_config` of its config states it."""

from typing import Any, Literal

StoredFormat = Literal["plain", "mxfp4", "fp8", "bitsandbytes", "unknown"]

QUANTISATION = "quantization_config"


def stored_format(config: Any) -> StoredFormat:
    """MXFP4 counts only for gpt-oss, FP8 only with a scale for each block, and bitsandbytes only in 4 bits."""
    settings = _settings(config)
    if not isinstance(settings, dict):
        return "plain" if settings is None else "unknown"
    if settings.get("load_in_4bit"):
        return "bitsandbytes"
    method, block = settings.get("quant_method"), settings.get("weight_block_size")
    if method == "mxfp4" and config.model_type == "gpt_oss":
        return "mxfp4"
    has_blocks = isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
    is_dynamic = settings.get("activation_scheme", "dynamic") == "dynamic"
    if method == "fp8" and has_blocks and is_dynamic and settings.get("expert_dtype", "fp8") == "fp8":
        return "fp8"
    return "unknown"


def fp8_block(config: Any) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    rows, columns = _settings(config)["weight_block_size"]
    return rows, columns


def _settings(config: Any) -> Any:
    own = getattr(config, QUANTISATION, None)
    return getattr(config.get_text_config(), QUANTISATION, None) if own is None else own
