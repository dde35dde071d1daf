"""Options of sampling, and of learning from rewards."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from packtrain.config.base import ANY_ORDER, Name, Options, comma_separated, refuse_set
from packtrain.config.training import DEFAULT_BATCH_SIZE, TrainingOptions


def listed(value: object) -> Sequence[object]:
    refuse_set(value)
    return value if isinstance(value, list | tuple) else [value]


def _scaling(value: object) -> object:
    return {"true": "group", "false": "none"}.get(str(value).lower(), value)


class DrawOptions(Options):
    """sampling"""

    temperature: float = Field(1.0, ge=0, le=100)
    """divides the logits; 0 is greedy"""
    top_k: int = Field(0, ge=0)
    """keep only this many of the likeliest tokens; 0 keeps all"""
    top_p: float = Field(1.0, gt=0, le=1)
    """keep only the fewest tokens that have this much probability together"""
    min_p: float = Field(0.0, ge=0, le=1)
    """keep only tokens with at least this share of the likeliest one's probability"""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(listed), ANY_ORDER] = []
    """texts that end a completion"""
    stop_token_ids: Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(comma_separated), ANY_ORDER] = []
    """tokens that end a completion, beside the model's own"""
    ignore_eos: bool = False
    """go on past the model's own end tokens"""

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, values: dict[str, Any]) -> dict[str, Any]:
        """As TRL and vLLM write that a setting is off."""
        unset = {key for key in DrawOptions.model_fields if key in values and values[key] is None}
        unset |= {"top_k"} if str(values.get("top_k")) == "-1" else set()
        return {key: value for key, value in values.items() if key not in unset}

    @model_validator(mode="after")
    def _check_temperature(self) -> Self:
        if 0 < self.temperature < 1e-4:
            raise ValueError("--temperature is too near 0; give 0 for greedy decoding, or 0.0001 or more")
        return self


class RequestOptions(DrawOptions):
    """sampling"""

    max_new_tokens: int = Field(512, ge=1)
    """in a completion; it also ends where the sequence reaches --max-length"""
    num_generations: int = Field(1, ge=1)
    """completions for each prompt"""


class CacheOptions(Options):
    """speed and memory"""

    max_sequences: int = Field(256, ge=1, le=4096)
    """the most completions that are written at once"""
    kv_cache_mib: float | None = Field(None, gt=0)
    """the most memory for keys and values (default: what is needed and free; 2048 on the CPU)"""


class RewardOptions(Options):
    """rewards"""

    reward: Annotated[list[Name | Callable[..., Any]], BeforeValidator(listed)] = []
    """file.py:function, module:function, number[:COLUMN] or regex:PATTERN; several add up"""
    reward_weights: Annotated[list[float], BeforeValidator(comma_separated)] = []
    """one for each reward (default: all 1)"""
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_scaling)] = "group"
    """whose standard deviation divides the advantages"""
    num_completions_to_log: int = Field(4, ge=0)
    """of each step's completions, how many go into completions.jsonl"""


class RolloutOptions(DrawOptions, CacheOptions):
    """sampling"""

    num_generations: int = Field(8, ge=2, le=1024)
    """completions for each prompt"""
    max_completion_length: int = Field(512, ge=1)
    """tokens in a completion"""
    num_iterations: int = Field(1, ge=1)
    """optimizer steps on each batch of completions"""


class PolicyOptions(Options):
    """policy loss"""

    loss_type: Literal["grpo", "dapo", "dr_grpo"] = "dapo"
    """a mean over each completion and then over them, a mean over all tokens, or a sum over the most there could be"""
    epsilon: float = Field(0.2, ge=0)
    """a ratio is clipped this far below 1"""
    epsilon_high: float | None = Field(None, ge=0)
    """a ratio is clipped this far above 1 (default: --epsilon)"""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """a ratio for each token, or their geometric mean for each completion"""
    beta: float = Field(0.0, ge=0)
    """the weight of the KL divergence from the model as it starts"""
    use_bias_correction_kl: bool = True
    """weigh that divergence by the ratio, which makes its gradient unbiased"""
    mask_truncated_completions: bool = False
    """learn nothing from completions that were cut off"""


class GrpoOptions(TrainingOptions, PolicyOptions, RolloutOptions, RewardOptions):
    common = (*TrainingOptions.common, "reward", "num_generations", "max_completion_length")
    without = ("batch_tokens", "train_on", "long_chats", "shard_size", "tensor_parallel", "pipeline_parallel")

    learning_rate: float = Field(1e-6, ge=0)
    """AdamW's highest learning rate"""
    batch_size: int | None = Field(None, ge=1)
    """completions in an optimizer step, a multiple of --num-generations (default: 8)"""

    @model_validator(mode="before")
    @classmethod
    def _with_own_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Not even a stored adapter's dropout: the sampler has none, so training would score another policy."""
        is_auto = values.get("sharding", "auto") == "auto"
        return {"lora_dropout": 0.0} | values | ({"sharding": "replicated"} if is_auto else {})

    @model_validator(mode="after")
    def _check_fit(self) -> Self:
        group = self.num_generations
        if self.batch_size and self.batch_size % group:
            raise ValueError(f"--batch-size counts completions, so give a multiple of --num-generations {group}")
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError("give --reward-weights one weight for each --reward")
        if not self.temperature or self.top_k == 1:
            raise ValueError("greedy completions are all equal, and teach nothing; raise --temperature or --top-k")
        if self.sharding in ("full", "hybrid"):
            raise ValueError("each GPU samples with the whole model, so grpo takes only --sharding replicated")
        return self

    @property
    def prompts_in_a_step(self) -> int:
        return -(-(self.batch_size or DEFAULT_BATCH_SIZE) // self.num_generations)
