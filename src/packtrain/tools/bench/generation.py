"""Generation beside transformers': distinct prompts, each continued by the same number of tokens.

The prefill is left out of the decoding figures by subtracting the time of a call that generates only the first token.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models
from torch.nn.attention import SDPBackend, sdpa_kernel

from packtrain.engine.engine import Engine
from packtrain.errors import first_line
from packtrain.inference.sampler import Sampler
from packtrain.models.added_tokens import AddedTokens
from packtrain.models.decoder import Decoder
from packtrain.models.hf.pretrained import Pretrained
from packtrain.planner.gpu_memory import empty_cache
from packtrain.planner.gpus import gpu_at
from packtrain.tools.bench.bandwidth import decoding_bytes
from packtrain.tools.bench.step import random_engine
from packtrain.tools.bench.timing import seconds
from packtrain.tools.bench.workloads import Benchmark

SEQUENCES = (1, 64, 256)
# cuDNN builds a plan for each new length, which makes a step of transformers' decoding several times slower.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_PEERS_WARM_UP = 4  # tokens

Generate = Callable[[list[list[int]], int], int]  # prompts and new tokens for each -> the tokens that were generated


def bench_generation(
    workload: Benchmark, price_per_hour: float | None, *, peers: bool, **options: Any
) -> dict[str, dict[str, Any]]:
    """A workload with LoRA is also timed without it, as a merged model is served."""
    engine = sampling_engine(workload, **options)
    results = _own_rows("packtrain", workload, engine, price_per_hour)
    if workload.lora_r is not None and not engine.options.load_in_4bit:
        engine.unload()
        engine = sampling_engine(replace(workload, lora_r=None), **options)
        results |= _own_rows("packtrain without LoRA", workload, engine, price_per_hour)
    if not peers:
        return results
    for name, generate in _peers(workload, engine):
        for count in SEQUENCES:
            prompts = _prompts(workload, count)
            try:
                generate(prompts, _PEERS_WARM_UP)
                results[f"{name}, {count}"] = _measured(generate, prompts, workload, engine, price_per_hour)
            except Exception as error:
                results[f"{name}, {count}"] = {"skipped": f"failed: {first_line(error)[:80]}"}
        empty_cache(engine.device)
    return results


def _own_rows(
    name: str, workload: Benchmark, engine: Engine, price_per_hour: float | None
) -> dict[str, dict[str, Any]]:
    generate = partial(_generate, Sampler(engine))
    rows = {}
    for count in SEQUENCES:
        prompts = _prompts(workload, count)
        generate(prompts, workload.generated[1])
        rows[f"{name}, {count}"] = _measured(generate, prompts, workload, engine, price_per_hour)
    empty_cache(engine.device)
    return rows


def _prompts(workload: Benchmark, count: int) -> list[list[int]]:
    vocabulary = workload.config().get_text_config().vocab_size
    prompts: list[list[int]] = (
        np.random.default_rng(0).integers(vocabulary, size=(count, workload.generated[0])).tolist()
    )
    return prompts


def _measured(
    generate: Generate, prompts: list[list[int]], workload: Benchmark, engine: Engine, price_per_hour: float | None
) -> dict[str, Any]:
    prompt, new = workload.generated
    count = len(prompts)
    whole = seconds(partial(_generate_all, generate, prompts, new), engine.device)
    # The fastest of some tries, since any delay here would flatter the decoding.
    first_token = min(seconds(partial(_generate_all, generate, prompts, 1), engine.device) for _ in range(3))
    decoding = whole - first_token
    least = _least_seconds(engine, count, range(prompt, prompt + new))
    least_decoding = _least_seconds(engine, count, range(prompt + 1, prompt + new))
    return {
        "milliseconds": 1000 * whole / new,
        "first_token_milliseconds": 1000 * first_token,
        "decoding_milliseconds": 1000 * decoding / (new - 1),
        "tokens_per_second": count * new / whole,
        "share_of_bandwidth": least and least / whole,
        "decoding_share_of_bandwidth": least_decoding and least_decoding / decoding,
        "dollars_per_million_tokens": price_per_hour and price_per_hour / 3600 * whole / (count * new) * 1e6,
    }


def sampling_engine(workload: Benchmark, **options: Any) -> Engine:
    """A `random_engine` with a tokenizer that has only an EOS token."""
    engine = random_engine(workload, max_length=sum(workload.generated), **options)
    core = Tokenizer(models.WordLevel({"<end>": 0}, "<end>"))
    tokenizer: Any = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    added = AddedTokens(engine.model.vocabulary)
    engine.pretrained = Pretrained(engine.model.config, "random", "random", tokenizer=tokenizer, files={}, added=added)
    return engine


def _generate_all(generate: Generate, prompts: list[list[int]], new: int) -> None:
    if (count := generate(prompts, new)) != len(prompts) * new:
        raise RuntimeError(f"It gave {count} tokens instead of {len(prompts) * new}")


def _least_seconds(engine: Engine, sequences: int, lengths: range) -> float | None:
    if engine.device.type != "cuda" or not (gpu := gpu_at(engine.device)).is_listed or engine.options.load_in_4bit:
        return None
    assert isinstance(engine.model, Decoder)
    return decoding_bytes(engine.model, sequences, lengths) / (1e9 * gpu.gigabytes_per_second)


def _generate(sampler: Sampler, prompts: list[list[int]], new: int) -> int:
    return sum(len(each.token_ids) for each in sampler.generate(prompts, max_new_tokens=new, ignore_eos=True))


def _peers(workload: Benchmark, engine: Engine) -> Iterator[tuple[str, Generate]]:
    """transformers' two ways to generate, with its default attention and no adapter."""
    with engine.device:
        hf_model: Any = transformers.AutoModelForCausalLM.from_config(workload.config(), dtype=engine.dtype).eval()
    hf_model.generation_config.eos_token_id = None
    settings = {"do_sample": True, "top_k": 0, "pad_token_id": 0}

    @sdpa_kernel(WITHOUT_CUDNN)
    def plain(prompts: list[list[int]], new: int) -> int:
        tokens = torch.tensor(prompts, device=engine.device)
        found = hf_model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=new, **settings)
        return int(found.numel() - tokens.numel())

    @sdpa_kernel(WITHOUT_CUDNN)
    def continuous(prompts: list[list[int]], new: int) -> int:
        blocks = len(prompts) * (sum(workload.generated) // 32 + 2) + 64
        paging = transformers.ContinuousBatchingConfig(block_size=32, num_blocks=2 * blocks, max_batch_tokens=2048)
        found = hf_model.generate_batch(
            prompts, transformers.GenerationConfig(max_new_tokens=new, eos_token_id=-1, **settings), paging
        )
        return sum(len(each.generated_tokens) for each in found.values())

    yield "generate", plain
    yield "generate_batch", continuous
