"""Options that concern one step."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from packtrain.config.base import MayChange, Name, Names, Options, SeedOptions
from packtrain.config.data import EncodingOptions, TrustOptions, VocabularyOptions

Recompute = Literal["nothing", "cheap", "blocks", "offload"]
GPU_MICRO_BATCH_TOKENS, CPU_MICRO_BATCH_TOKENS = 8192, 2048  # the defaults where the planner does not run
DEFAULT_LORA_ALPHA = 32


def _dtype_as_text(value: object) -> object:
    """Recognises a torch.dtype without importing torch, which --help must not wait for."""
    return str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value


class MicroBatchOptions(Options):
    """speed and memory"""

    micro_batch_tokens: MayChange[int | None] = Field(None, ge=1)
    """tokens in one forward pass; changes only rounding (default: what fits; 2048 on the CPU)"""


class ComputeOptions(MicroBatchOptions):
    """speed and memory"""

    dtype: Annotated[Literal["auto", "bfloat16", "float32"], BeforeValidator(_dtype_as_text)] = "auto"
    """the compute dtype; auto is bfloat16 on a GPU that has it, and otherwise float32"""


class FourBitOptions(Options):
    """speed and memory"""

    load_in_4bit: bool | None = None
    """keep the frozen linear layers in 4 bits (QLoRA), with bitsandbytes (default: as a stored adapter was trained)"""


class ChangedBaseOptions(Options):
    """LoRA"""

    accept_changed_base: MayChange[bool] = False
    """use an adapter even if its base model's weights are not those that it was trained on"""


class GraphOptions(Options):
    """speed and memory"""

    cuda_graphs: MayChange[bool] = True
    """on a GPU, replay the blocks' kernels from CUDA graphs; changes only rounding"""


class SpeedOptions(GraphOptions):
    """speed and memory"""

    recompute: MayChange[Literal["auto", Recompute]] = "auto"
    """activation checkpointing: the backward pass recomputes nothing, only cheap activations, or whole blocks;
    offload also keeps the blocks' inputs in the host's memory and tiles their rows, for the longest rows"""
    gradient_checkpointing: MayChange[bool] = False
    """TRL's name for --recompute blocks"""
    head_scratch_mib: MayChange[int | None] = Field(None, ge=1)
    """the memory limit for the LM head's temporaries; less is slower (default: what fits; 256 on the CPU)"""
    fp8: bool = False
    """run the matmuls of the blocks' linear layers in FP8, which is approximate; needs an Ada or Hopper GPU"""

    @model_validator(mode="after")
    def _check_level(self) -> Self:
        if self.gradient_checkpointing and self.recompute in ("nothing", "offload"):
            raise ValueError("--gradient-checkpointing means --recompute blocks; give only one of the two")
        return self

    @property
    def recomputed(self) -> Recompute | None:
        """The level of recomputation that the user asked for, or None to let the planner choose."""
        return "blocks" if self.gradient_checkpointing else None if self.recompute == "auto" else self.recompute


class LoraOptions(SeedOptions):
    """LoRA"""

    lora_r: int | None = Field(None, ge=1, le=4096)
    """train a LoRA adapter of this rank instead of all weights; leave it out to go on training a stored adapter"""
    lora_alpha: float | None = Field(None, gt=0)
    """the LoRA update is scaled by alpha / rank (default: 32)"""
    use_rslora: bool = False
    """scale by alpha / sqrt(rank) instead"""
    lora_dropout: float | None = Field(None, ge=0, lt=1)
    """dropout on the adapter's inputs (default: 0, or a stored adapter's)"""
    lora_target_modules: Names = []
    """the layers to adapt, by name suffix, as in q_proj,v_proj (default: all but the head and routers)"""
    lora_modules_to_save: Names = []
    """modules to train in full and store in the adapter, as in embed_tokens,lm_head"""


class VisionOptions(Options):
    """images"""

    vision_tower: Literal["frozen", "full", "lora"] = "frozen"
    """how the vision tower and its projector are trained: not at all, in full, or with LoRA on all linear layers"""


class OptimizerOptions(SeedOptions):
    """optimizer"""

    learning_rate: float = Field(2e-5, ge=0)
    """AdamW's peak learning rate"""
    weight_decay: float = Field(0.0, ge=0)
    """decoupled weight decay, on weight matrices and embeddings; norms, biases and other vectors get none"""
    max_grad_norm: float = Field(1.0, ge=0)
    """clip the gradient to this norm; 0 turns clipping off"""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's decay rate of the first moment"""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """AdamW's decay rate of the second moment"""
    adam_epsilon: float = Field(1e-8, gt=0)
    """added to AdamW's denominator"""
    master_weights: bool = False
    """keep fp32 weights and moments instead of rounding stochastically to bfloat16; 8 more bytes a parameter"""
    full_determinism: MayChange[bool] = False
    """on a GPU, use only deterministic kernels, so that a run repeats bit for bit; slower"""
    router_aux_loss_coef: float | None = Field(None, ge=0)
    """the weight of the load-balancing loss of a mixture of experts; 0 turns it off (default: as its config says)"""


class SharingOptions(Options):
    """run folder"""

    share_weights: MayChange[Name | None] = None
    """a path for a socket, through which other processes of yours can use the live weights between steps"""


class EngineOptions(
    SharingOptions,
    TrustOptions,
    OptimizerOptions,
    LoraOptions,
    VisionOptions,
    ChangedBaseOptions,
    EncodingOptions,
    VocabularyOptions,
    ComputeOptions,
    SpeedOptions,
    FourBitOptions,
):
    pass
