"""PEFT as the reference for adapters."""

import peft
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from packtrain import Engine
from tests.support import mixtures, oracle, tiny

_SMALL_MIXTURES = {
    "qwen3_moe": {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "glm4_moe": {"num_hidden_layers": 2},
    "gemma4_text": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
}


def save_mixture(folder, family):
    """No matrix of its experts is square, which would hide a transposition."""
    width = {"moe_intermediate_size": 20} if "moe_intermediate_size" in mixtures.FAMILIES[family] else {}
    return mixtures.save_model(folder, family, router_loss=False, **width, **_SMALL_MIXTURES.get(family, {}))


def load(folder, dtype=torch.float32):
    options = {"dtype": dtype, "attn_implementation": "eager", "is_trainable": True}
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, **options).eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)  # PEFT widens an adapter to fp32
    return model


def under_our_names(model, tensors):
    """A PEFT model's parameters or gradients, by name, with packtrain's names and its shapes for LoRA on experts."""
    renamed = {}
    for name, tensor in tensors.items():
        path, _, kind = name.partition(".lora_")
        if kind and getattr(wrapper := model.get_submodule(path), "num_experts", 1) > 1:
            name = f"{path.removesuffix('.base_layer')}.{wrapper.parameter_name}.lora_{kind}"
            experts = wrapper.num_experts
            is_down = kind.startswith("A")
            tensor = tensor.unflatten(0, (experts, -1)) if is_down else tensor.unflatten(1, (-1, experts)).movedim(2, 0)
        plain = name.removeprefix("base_model.model.").replace(".modules_to_save", "").replace(".default", "")
        renamed[plain] = tensor
    return renamed


def loss_and_gradients(model, examples):
    """Under packtrain's names."""
    loss, gradients = oracle.loss_and_gradients(model, examples)
    return loss, under_our_names(model, gradients)


def trained(base, folder, examples=None, **options):
    """An engine whose adapter has moved well away from its start, and is saved in `folder`."""
    engine = Engine(base, **{"dtype": "float32", "lora_r": 4, "learning_rate": 0.01, "max_length": 512} | options)
    for _ in range(3):
        engine.forward_backward(examples or tiny.documents([20, 9]))
        engine.step()
    engine.save(folder)
    return engine


def made_by_peft(model, folder, **settings):
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4} | settings))
    generator = torch.Generator().manual_seed(1)
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    wrapped.save_pretrained(folder)
    return wrapped.eval()


def quantised(folder, dtype=torch.float32):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=settings)


def in_4_bits(matrix):
    packed, state = quantize_4bit(matrix.contiguous(), compress_statistics=True, quant_type="nf4")
    state.shape = 1, matrix.numel()  # with AVX-512, bitsandbytes gets only one row right
    return dequantize_4bit(packed, state).view(matrix.shape)


@torch.no_grad()
def round_to_4_bits(folder, dtype=torch.float32):
    model = oracle.load(folder, dtype)
    for name, weight in quantised(folder, dtype).named_parameters():
        if hasattr(weight, "quant_state"):
            shape, weight.quant_state.shape = weight.quant_state.shape, (1, weight.quant_state.shape.numel())
            model.get_parameter(name).data = dequantize_4bit(weight.data, weight.quant_state).view(shape).cpu()
    model.save_pretrained(folder)
