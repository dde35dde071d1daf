"""One step of a tiny decoder through the engine, as training would take it, beside transformers in fp64.

The reference runs on the CPU, so a faulty GPU cannot be wrong twice in the same way.
"""

import copy
import math
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from packtrain.batch import Example
from packtrain.engine.device import compute_dtype, default_device, dtype_name
from packtrain.engine.engine import Engine
from packtrain.models.hf.weight_files import WeightFiles
from packtrain.models.hf.weights import load_decoder
from packtrain.tools.doctor.examination import Findings
from packtrain.tools.doctor.experts import ExpertsCase

_VOCABULARY = 331
_LOSS = "loss"
_SIZES = {"hidden_size": 192, "intermediate_size": 520, "num_hidden_layers": 2, "vocab_size": _VOCABULARY}
_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64}
_FLOAT32_ERROR = 1e-4
_BFLOAT16_LOSS_ERROR = 5e-3
_TIMES_EAGER_ERROR = 3  # for a gradient in bf16


def examine() -> Findings:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, more of them mostly wait for each other
    try:
        return _test(default_device())
    finally:
        torch.set_num_threads(threads)


def _test(device: torch.device) -> Findings:
    dtype = compute_dtype("auto", device)
    reference = _reference_model()
    examples = _examples()
    engine = _engine(reference, torch.empty(0, device=device, dtype=dtype))
    experts = ExpertsCase()
    of_experts = experts.with_kernels(torch.empty(0, device=device, dtype=dtype))
    actual = _engine_step(engine, examples) | of_experts

    def expected(dtype: torch.dtype) -> dict[str, Tensor]:
        return _reference_step(reference, examples, dtype) | experts.in_plain_torch(dtype)

    exact = expected(torch.float64)
    errors = _errors(actual, exact)
    allowed = dict.fromkeys(exact, _FLOAT32_ERROR)
    if dtype == torch.bfloat16:
        eager = _errors(expected(dtype), exact)
        allowed = {name: _TIMES_EAGER_ERROR * each for name, each in eager.items()} | {_LOSS: _BFLOAT16_LOSS_ERROR}

    def compared(name: str) -> Findings:
        error = errors[name] if math.isfinite(errors[name]) else None
        return {"passed": errors[name] <= allowed[name], "relative_error": error, "allowed": allowed[name]}

    def worst_of(names: Iterable[str]) -> Findings:
        worst = max(names, key=lambda name: errors[name] / allowed[name])
        return compared(worst) | {"worst": worst}

    checks = {
        "loss": compared(_LOSS),
        "gradients": worst_of(errors.keys() - {_LOSS, *of_experts}),
        "experts": worst_of(of_experts),
        "update": {"passed": bool(_engine_step(engine, examples)[_LOSS] < actual[_LOSS] * 0.95)},
    }
    passed = all(each["passed"] for each in checks.values())
    return {"device": str(device), "dtype": dtype_name(dtype), "passed": passed, "checks": checks}


@torch.no_grad()
def _reference_model() -> PreTrainedModel:
    """A tiny Qwen3 with peaked logits and uneven norm weights, since flat ones hide mistakes. It is exact in bf16."""
    config = AutoConfig.for_model("qwen3", **_SIZES, **_HEADS, tie_word_embeddings=False)
    model: PreTrainedModel = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        mean, spread = (0, parameter.shape[1] ** -0.5) if parameter.ndim > 1 else (1, 0.3)
        parameter.copy_(parameter.normal_(mean, spread, generator=generator).bfloat16())
    return model


def _examples() -> list[Example]:
    """Two documents, and a prompt with two answers."""
    generator = np.random.default_rng(0)
    first, second, prompt, *answers = (generator.integers(_VOCABULARY, size=size) for size in (9, 140, 50, 30, 20))
    pair = ((np.concatenate([prompt, each]), np.arange(len(prompt) + len(each)) >= len(prompt)) for each in answers)
    return [*(Example.of((each, np.ones(len(each)))) for each in (first, second)), Example.of(*pair)]


def _engine(reference: PreTrainedModel, like: Tensor) -> Engine:
    with tempfile.TemporaryDirectory(prefix="packtrain-") as folder:
        save_file(reference.state_dict(), Path(folder, "model.safetensors"))
        model = load_decoder(WeightFiles(Path(folder), reference.config), copy.deepcopy(reference.config), like)
    return Engine(model, dtype=dtype_name(like.dtype), learning_rate=1e-3)


def _engine_step(engine: Engine, examples: list[Example]) -> dict[str, Tensor]:
    """The loss, and each weight's gradient."""
    engine.forward_backward(examples)
    sums = engine.gradients.flat.cpu() / sum(each.num_scored for each in examples)
    return {each.name: each.view(sums) for each in engine.gradients.slices} | {
        _LOSS: torch.tensor(engine.step()["loss"], dtype=torch.float64)
    }


def _reference_step(reference: PreTrainedModel, examples: list[Example], dtype: torch.dtype) -> dict[str, Tensor]:
    model = copy.deepcopy(reference)
    terms = []
    for parameter in model.parameters():  # not the rotary frequencies, which stay in fp32
        parameter.data = parameter.data.to(dtype)
    for tokens, weights in (sequence for each in examples for sequence in each.sequences):
        ids = torch.from_numpy(tokens).long()
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].double()
        terms.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[weights[1:] != 0])
    loss = torch.cat(terms).mean()
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True)) | {_LOSS: loss.detach()}


def _errors(actual: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    errors = {name: (actual[name] - truth).norm() / truth.norm() for name, truth in exact.items()}
    return {name: float(each.nan_to_num(math.inf, math.inf)) for name, each in errors.items()}
