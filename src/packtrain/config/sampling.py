"""Options of the sampler."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from packtrain.config.base import ANY_ORDER, MayChange, Options, comma_separated, listed


class SamplingOptions(Options):
    """sampling"""

    temperature: float = Field(1.0, ge=0, le=100)
    """divides the logits; 0 is greedy"""
    top_k: int = Field(0, ge=0)
    """keep only this many of the likeliest tokens; 0 keeps all"""
    top_p: float = Field(1.0, gt=0, le=1)
    """nucleus sampling: keep the fewest likeliest tokens whose probabilities add up to this"""
    min_p: float = Field(0.0, ge=0, le=1)
    """keep only tokens with at least this fraction of the likeliest token's probability"""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(listed), ANY_ORDER] = []
    """texts that end a completion"""
    stop_token_ids: Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(comma_separated), ANY_ORDER] = []
    """token ids that end a completion, besides the model's own"""
    ignore_eos: bool = False
    """keep generating past the model's own end tokens"""

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Drops None and a top_k of -1, with which TRL and vLLM turn a setting off."""
        unset = {key for key in SamplingOptions.model_fields if key in values and values[key] is None}
        unset |= {"top_k"} if str(values.get("top_k")) == "-1" else set()
        return {key: value for key, value in values.items() if key not in unset}

    @model_validator(mode="after")
    def _check_temperature(self) -> Self:
        if 0 < self.temperature < 1e-4:
            raise ValueError("--temperature is too near 0; give 0 for greedy decoding, or 0.0001 or more")
        return self


class RequestOptions(SamplingOptions):
    """sampling"""

    keeps_stop_text: ClassVar[bool] = True  # at the end of a completion's text; OpenAI's API leaves it out

    max_new_tokens: int = Field(512, ge=1)
    """the most tokens in a completion; it also ends where the sequence reaches --max-length"""
    num_generations: int = Field(1, ge=1)
    """completions for each prompt"""


class CacheOptions(Options):
    """speed and memory"""

    max_sequences: MayChange[int] = Field(256, ge=1, le=4096)
    """the most sequences that are decoded at once"""
    kv_cache_mib: MayChange[float | None] = Field(None, gt=0)
    """the memory limit for the KV cache and recurrent states (default: what is needed and free; 2048 on the CPU)"""


class CompletionOptions(SamplingOptions, CacheOptions):
    """sampling"""

    max_completion_length: int = Field(512, ge=1)
    """the most tokens in a completion"""
    num_completions_to_log: MayChange[int] = Field(4, ge=0)
    """how many of each step's completions go into completions.jsonl"""
