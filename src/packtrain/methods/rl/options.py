"""The options of `grpo`. Imports no torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from packtrain.config.base import MayChange, Options, comma_separated
from packtrain.config.data import Data
from packtrain.config.parsing import narrowed
from packtrain.config.rewards import RewardCallOptions, RewardList
from packtrain.config.training import TrainingOptions
from packtrain.methods.episodes.options import EpisodeOptions

_CISPO_CAP = 5.0


def _scaling(value: object) -> object:
    return {"true": "group", "false": "none"}.get(str(value).lower(), value)


class RewardOptions(RewardCallOptions):
    """rewards"""

    reward: MayChange[RewardList] = []
    """file.py:function, module:function, a reward model's folder or Hub name, exact_match[:COLUMN],
    tool_call[:COLUMN], number[:COLUMN] or regex:PATTERN; several add up"""
    reward_weights: Annotated[list[float], BeforeValidator(comma_separated)] = []
    """a weight for each --reward (default: all 1)"""
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_scaling)] = "group"
    """divide the advantages by the standard deviation of their group's rewards, of the batch's, or by nothing"""


class RolloutOptions(EpisodeOptions):
    """sampling"""

    num_generations: int = Field(8, ge=2, le=1024)
    """completions for each prompt"""
    num_iterations: int = Field(1, ge=1)
    """optimizer steps on each batch of completions"""


class PolicyLossOptions(Options):
    """policy loss"""

    loss_type: Literal["grpo", "dapo", "dr_grpo", "cispo"] = "dapo"
    """how token losses are averaged. grpo: per completion, then over completions. dapo: over all tokens.
    dr_grpo: divided by batch size x --max-completion-length. cispo: as dapo, but a clipped token keeps its gradient"""
    epsilon: float = Field(0.2, ge=0)
    """the importance ratio is clipped this far below 1"""
    epsilon_high: float | None = Field(None, ge=0)
    """the importance ratio is clipped this far above 1 (default: --epsilon). For cispo, it is the highest
    ratio (default: 5)"""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """an importance ratio for each token, or their geometric mean for each completion (GSPO)"""
    beta: float = Field(0.0, ge=0)
    """the weight of the KL penalty against the starting model"""
    use_bias_correction_kl: bool = True
    """multiply the KL penalty by the importance ratio, which makes its gradient unbiased"""
    mask_truncated_completions: bool = False
    """leave completions that hit the length limit out of the loss"""

    @property
    def highest_ratio(self) -> float:
        if self.loss_type == "cispo":
            return self.epsilon_high or _CISPO_CAP
        return 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)


class CorrectionOptions(Options):
    """policy loss"""

    importance_sampling_correction: MayChange[bool] = True
    """weight the policy loss by the trainer's probability over the sampler's, which rounding makes differ"""
    importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        "token_truncate"
    )
    """a weight for each token, or their product for each completion. One that is out of bounds is truncated to the
    bound, or masked to 0"""
    importance_sampling_clip_max: float = Field(3.0, gt=1, lt=1e30)
    """the upper bound of that weight"""
    importance_sampling_clip_min: float | None = Field(None, ge=0, lt=1)
    """the lower bound of that weight (default: none)"""

    @property
    def weighs_sequences(self) -> bool:
        return self.importance_sampling_correction and self.importance_sampling_mode.startswith("sequence")


class GrpoOptions(TrainingOptions, RewardOptions, PolicyLossOptions, CorrectionOptions, RolloutOptions):
    common = (*TrainingOptions.common, "reward", "num_generations", "max_completion_length")
    without = ("batch_tokens", "train_on", "long_chats", "shard_size", "tensor_parallel", "pipeline_parallel")
    plan_note = "Every completion is taken to be as long as it may be, and reward functions to take no time."
    plan_blanks = ("reward",)
    usual_metric = "eval_reward"

    data: MayChange[Data] = None
    """files, folders, globs, URLs or Hub datasets; add :NAME to choose a split, or a workbook's sheet. It may be left
    out if an environment's reset writes the prompts"""
    learning_rate: float = Field(1e-6, ge=0)
    """AdamW's peak learning rate"""
    batch_size: int | None = Field(None, ge=1)
    """completions in an optimizer step, a multiple of --num-generations (default: 8)"""

    @model_validator(mode="before")
    @classmethod
    def _with_own_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Turns off even a stored adapter's dropout: the sampler has none, so training would score another policy."""
        return {"lora_dropout": 0.0} | values

    @model_validator(mode="after")
    def _check_fit(self) -> Self:
        group = self.num_generations
        if self.batch_size and self.batch_size % group:
            raise ValueError(f"--batch-size counts completions, so give a multiple of --num-generations {group}")
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError("give --reward-weights one weight for each --reward")
        if self.loss_type == "cispo" and self.epsilon_high is not None and self.epsilon_high < 1:
            raise ValueError("with cispo, --epsilon-high is the highest ratio itself, so give 1 or more, such as 5")
        if not self.temperature or self.top_k == 1:
            raise ValueError("greedy completions are all equal, and teach nothing; raise --temperature or --top-k")
        if self.shards_weights:
            raise ValueError("each GPU samples with the whole model, so grpo takes only --sharding replicated or zero2")
        return self


def reply_options(options: TrainingOptions) -> GrpoOptions:
    """For --eval-reward. Replies are greedy. A method that samples lends them its tools, its stops and its length."""
    own: dict[str, Any] = {"reward": options.eval_reward, "reward_weights": [], "num_generations": 1}
    own |= {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "mask_truncated_completions": False}
    own["num_completions_to_log"] = options.eval_completions_to_log
    if options.eval_max_new_tokens:
        own["max_completion_length"] = options.eval_max_new_tokens
    return narrowed(options, GrpoOptions, **own)
