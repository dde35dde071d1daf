"""Decoding from CUDA graphs, in bf16."""

import numpy as np
import pytest
import torch

import packtrain
from packtrain import Engine, Sampler
from tests.support import oracle, tiny
from tests.support.generation import greedy, layout_of, page_bytes, prompts_of
from tests.support.runs import metrics_of

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 192, "intermediate_size": 528, "num_hidden_layers": 3, "head_dim": 64}
QWEN_3_5 = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
GEMMA_4 = {"num_hidden_layers": 6, "head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 32}
PROMPTS = prompts_of([1, 16, 17, 90, 5, 33])
SETTINGS = {"max_new_tokens": 45, "num_generations": 3, "seed": 1, "top_k": 40, "top_p": 0.95, "temperature": 0.8}


def saved(folder, family, **overrides):
    tiny.model(family, **SIZES | overrides).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def by_transformers(folder, dtype, completions):
    hf_model, found = oracle.load(folder).to("cuda", dtype), []
    for each in completions:
        prompt = PROMPTS[each.request]
        tokens = torch.tensor([prompt + each.token_ids], device="cuda")
        logits = hf_model(tokens).logits[0, len(prompt) - 1 : -1].double() / SETTINGS["temperature"]
        found.append(logits.log_softmax(1).gather(1, tokens[0, len(prompt) :, None]).flatten().cpu())
    return torch.cat(found)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3", {}),
        ("gemma2", {"sliding_window": 9, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
        ("mistral", {"sliding_window": 40}),
        ("lfm2", {}),
        ("qwen3_5_text", QWEN_3_5),
        ("gemma4_text", GEMMA_4),
    ],
)
def test_scores_are_as_accurate_as_eager_bf16_even_in_a_full_cache(tmp_path, family, overrides):
    engine = Engine(folder := saved(tmp_path, family, **overrides))
    limit = 20.5 * page_bytes(engine.model) + 6 * layout_of(engine.model).slot_bytes
    found = Sampler(engine, kv_cache_mib=limit / 2**20).generate(PROMPTS, **SETTINGS)
    ours = torch.tensor([value for each in found for value in each.logprobs])
    exact, eager = (by_transformers(folder, dtype, found) for dtype in (torch.float32, torch.bfloat16))
    assert oracle.error(ours, exact) <= 2 * oracle.error(eager, exact)


@pytest.mark.parametrize(
    ("family", "overrides", "options"),
    [
        ("qwen3", {}, {}),
        ("qwen3", {}, {"lora_r": 8}),
        ("qwen3", {}, {"lora_r": 8, "fp8": True}),
        ("gemma2", {"sliding_window": 9}, {}),
        ("lfm2", {}, {}),
        ("qwen3_5_text", QWEN_3_5, {}),
        ("gemma4_text", GEMMA_4, {"lora_r": 8}),
    ],
)
def test_graphs_outlive_the_cache_and_follow_the_weights(tmp_path, family, overrides, options):
    engine = Engine(saved(tmp_path, family, **overrides), learning_rate=0.01, **options)
    graphed, eager, seen, ballast = Sampler(engine), Sampler(engine), [], []
    eager._queue._runner._graph = lambda _, step: type("Launches", (), {"replay": step})
    for _ in range(3):
        found = [[each.logprobs for each in sampler.generate(PROMPTS, **SETTINGS)] for sampler in (graphed, eager)]
        assert found[0] == found[1]
        assert found[0] not in seen
        seen.append(found[0])
        sizing = graphed._queue._sizing
        ballast.append(torch.ones(sizing._bytes(sizing._last), dtype=torch.uint8, device="cuda"))
        engine.forward_backward(tiny.documents([100, 90]))
        engine.step()
    assert all(each.all() for each in ballast)  # it took the cache's place
    assert 0 < len(graphed._queue._runner._graphs) <= 6


def test_a_capture_takes_the_memory_that_the_allocator_has_cached(tmp_path):
    sampler = Sampler(saved(tmp_path, "qwen3"))
    expected = sampler.generate(PROMPTS, **SETTINGS)
    torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    fresh = Sampler(sampler._policy)
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**20) / torch.cuda.mem_get_info()[1])
    try:
        assert fresh.generate(PROMPTS, **SETTINGS) == expected
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_fp32_gives_transformers_greedy_tokens(tmp_path, family):
    sampler = Sampler(folder := tiny.save_model(tmp_path, family), dtype="float32")
    found = sampler.generate(PROMPTS, temperature=0, max_new_tokens=20, ignore_eos=True)
    assert [each.token_ids for each in found] == [greedy(folder, prompt, 20)[0] for prompt in PROMPTS]


@pytest.mark.parametrize("options", [{"beta": 0.01}, {"lora_r": 8, "beta": 0.01, "num_iterations": 2}])
def test_grpo_raises_a_reward(tmp_path, options):
    def small_tokens(completion_ids, **_):
        return [np.mean(np.array(ids) < 100) for ids in completion_ids]

    rows, sizes = [{"question": word} for word in tiny.WORDS], {"batch_size": 64, "max_completion_length": 12}
    folder, run = saved(tmp_path / "model", "qwen3"), tmp_path / "run"
    packtrain.grpo(folder, rows, run, reward=small_tokens, max_steps=24, learning_rate=3e-3, **sizes, **options)
    first, *_, last = metrics_of(run)
    assert last["reward"] > first["reward"] + 0.2
    assert 0 < first["sampling/sampling_logp_difference/mean"] < 0.1
    assert first["kl"] < 1e-2 < last["kl"]


@pytest.mark.parametrize("options", [{}, {"lora_r": 8}])
def test_episodes_are_scored_where_they_were_sampled_and_a_step_may_have_no_pass(tmp_path, options):
    class Game:
        def reset(self):
            self.said = []

        def get_user_turn(self, content):
            self.said.append(content)
            return "the red boat " * 9 if len(self.said) < 3 else None

    def reward(completion_ids, trainer_state):
        return [ids[0] * (trainer_state.global_step % 2) for ids in completion_ids]

    rows, run = [{"question": word} for word in tiny.WORDS], tmp_path / "run"
    options = options | {"batch_size": 16, "max_steps": 4, "stop_token_ids": list(range(40, 80))}
    packtrain.grpo(saved(tmp_path / "model", "qwen3"), rows, run, reward=reward, environment_factory=Game, **options)
    lines = metrics_of(run)
    assert [line["grad_norm"] > 0 for line in lines] == [False, True] * 2
    assert lines[1]["episodes/max_turns"] == 3
    assert 0 < lines[1]["sampling/sampling_logp_difference/mean"] < 0.1
