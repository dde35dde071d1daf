"""Whole steps against TRL's trainer, which is given the completions that packtrain sampled."""

from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

import packtrain
from packtrain import Engine, Sampler
from packtrain.engine.optimizer import AdamW
from packtrain.methods.episodes.runner import EpisodeRunner
from tests.support import mixtures, oracle, tiny
from tests.support.runs import metrics_of

ROWS = [{"prompt": "the red boat", "level": 1}, {"prompt": "a quiet harbour at dawn", "level": 3}]
SHARED = {
    "num_generations": 4,
    "max_completion_length": 14,
    "max_steps": 4,
    "temperature": 0.7,
    "learning_rate": 2e-3,
    "adam_epsilon": 1e-4,
    "reward_weights": [1.0, 0.3],
}
PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "save_strategy": "no"}
ENDS = [0, 2, *range(40, 70)]  # so many that some completions end
OUT_OF_BOUNDS = "sampling/frac_modified_importance_sampling_ratio"
CASES = [
    {},
    {"loss_type": "grpo", "scale_rewards": "batch"},
    {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
    {"num_iterations": 2, "epsilon": 0.1, "epsilon_high": 0.28, "beta": 0.3},
    {"num_iterations": 2, "loss_type": "grpo", "beta": 0.3, "use_bias_correction_kl": False},
    {"num_iterations": 4, "importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.3, "beta": 0.1},
    {"num_iterations": 2, "importance_sampling_level": "sequence", "mask_truncated_completions": True},
    {"num_iterations": 2, "importance_sampling_level": "sequence", "loss_type": "dr_grpo"},
    {"num_iterations": 2, "loss_type": "cispo", "epsilon_high": 1.1},
]


def evenness(completion_ids, level, **_):
    return [sum(token % 2 for token in ids) * each for ids, each in zip(completion_ids, level, strict=True)]


def opening(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else ids[0] / 100 for ids in completion_ids]


def gaps_in_opening(completion_ids, **_):
    """Only for TRL, to which a None among numbers is a 0. This adds the mean of the group's others."""
    values = np.array(opening(completion_ids), float).reshape(-1, 4)
    means = np.nansum(values, 1, keepdims=True) / np.maximum((~np.isnan(values)).sum(1, keepdims=True), 1)
    return (np.isnan(values) * means).flatten().tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("model"), "qwen3")
    transformers.GenerationConfig(eos_token_id=ENDS, pad_token_id=2).save_pretrained(folder)
    return folder


def run_ours(folder, output, options, monkeypatch):
    """Returns each batch's completions by prompt, and each step's clipped gradient."""
    batches, gradients, prepare, step = [], [], Engine.prepare, AdamW.step
    engines = []

    def noting(prompts, completion_ids, **others):
        batches.append({prompt: completion_ids[at : at + 4] for at, prompt in list(enumerate(prompts))[::4]})
        return evenness(completion_ids, **others)

    def noting_gradient(self, rate, scale):
        sums = engines[0].gradients
        gradients.append({each.name: each.view(sums.flat) * scale for each in sums.slices})
        step(self, rate, scale)

    noting.__name__ = "evenness"
    monkeypatch.setattr(Engine, "prepare", lambda self: (engines.append(self), prepare(self)))
    monkeypatch.setattr(AdamW, "step", noting_gradient)
    cutting = {"batch_size": 8, "micro_batch_tokens": 40, "head_scratch_mib": 1}
    packtrain.grpo(folder, ROWS, output, reward=[noting, opening], **cutting, **SHARED, **options)
    return batches, gradients


def run_trl(folder, output, options, batches, sampled=None, load=oracle.load):
    """With `sampled`, each batch's log-probabilities by completion, TRL takes the completions for vLLM's."""
    tokenizer, model, gradients = tiny.tokenizer(), load(folder), []

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            batch = batches.pop(0)
            completions = [batch[tokenizer.decode(ids)].pop(0) for ids in prompt_ids]
            known = sampled.pop(0) if self.use_vllm else None
            return completions, known and [known[tuple(ids)].pop(0) for ids in completions], None

        def _compute_loss(self, model, inputs):
            """TRL's own router loss is that of a padded batch. Here each sequence has one, weighted as in `dapo`."""
            ids, mask = (
                torch.cat([inputs[f"prompt_{key}"], inputs[f"completion_{key}"]], 1) for key in ("ids", "mask")
            )
            shares = inputs["completion_mask"].sum(1) / inputs["completion_mask"].sum()
            added = [oracle.added_loss(model, row[real > 0].tolist()) for row, real in zip(ids, mask, strict=True)]
            return super()._compute_loss(model, inputs) + sum(map(torch.mul, shares, added))

    class Noting(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.append(
                {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}
            )

    settings = {"per_device_train_batch_size": 8, "logging_steps": 1, "model_init_kwargs": None}
    settings |= {"router_aux_loss_coef": 0.0}
    settings |= SHARED | {"reward_weights": [1.0, 0.3, 0.3]}
    arguments = trl.GRPOConfig(str(output), **settings, **PLAIN, **options)
    data = datasets.Dataset.from_list(ROWS)
    rewards = [evenness, opening, gaps_in_opening]
    trainer = Replaying(model, rewards, arguments, data, processing_class=tokenizer, callbacks=[Noting])
    trainer.use_vllm = sampled is not None  # only now, or it would start vLLM
    trainer.train()
    return trainer.state.log_history[:4], gradients


@pytest.mark.parametrize("options", CASES, ids=lambda options: "-".join(map(str, options.values())) or "default")
def test_losses_gradients_and_metrics_are_trls(folder, tmp_path, monkeypatch, options):
    batches, our_gradients = run_ours(folder, tmp_path / "ours", options, monkeypatch)
    history, gradients = run_trl(folder, tmp_path / "trl", options, batches)
    lines = metrics_of(tmp_path / "ours")
    assert 0 < lines[0]["completions/clipped_ratio"] < 1
    assert lines[0]["sampling/sampling_logp_difference/mean"] < 1e-5
    assert any(line[clipped_name(options)] for line in lines) == ("num_iterations" in options)
    assert not any(line[OUT_OF_BOUNDS] for line in lines)
    assert ("kl" in lines[0]) == ("beta" in options)
    assert_same_steps(lines, history, our_gradients, gradients, options)


def clipped_name(options):
    return "cispo_clip_ratio" if options.get("loss_type") == "cispo" else "clip_ratio/region_mean"


def assert_same_steps(lines, history, our_gradients, gradients, options):
    for step, (ours, theirs) in enumerate(zip(lines, history, strict=True)):
        is_fresh = step % options.get("num_iterations", 1) == 0  # later, TRL's entropy is that of the newer weights
        names = ours.keys() & theirs.keys() - {"epoch", "num_tokens"} - ({"entropy"} if not is_fresh else set())
        assert {"loss", "grad_norm", clipped_name(options), *(["rewards/opening/std"] if is_fresh else [])} <= names
        for name in names:
            expected = theirs[name] if theirs[name] is None else pytest.approx(theirs[name], rel=1e-3, abs=2e-5)
            assert ours[name] == expected, (step, name)
    for ours, theirs in zip(our_gradients, gradients, strict=True):
        flat = [torch.cat([each[name].flatten() for name in theirs]) for each in (ours, theirs)]
        assert oracle.error(*flat) < 1e-4


@pytest.mark.parametrize(
    ("correction", "options"),
    [
        ({}, {}),
        ({"clip_min": 0.7, "clip_max": 1.5}, {"num_iterations": 2, "beta": 0.3, "mask_truncated_completions": True}),
        ({"mode": "token_mask", "clip_min": 0.5}, {"num_iterations": 2, "loss_type": "grpo"}),
        ({"mode": "sequence_truncate"}, {"num_iterations": 2, "importance_sampling_level": "sequence"}),
        ({"mode": "sequence_mask"}, {"loss_type": "dr_grpo", "mask_truncated_completions": True}),
        ({"correction": False}, {"num_iterations": 2}),
    ],
    ids=lambda each: "-".join(map(str, each.values())) or "default",
)
def test_the_samplers_gap_is_corrected_as_trl_corrects_vllms(folder, tmp_path, monkeypatch, correction, options):
    step, play, generator, sampled = Sampler.step, EpisodeRunner.play, np.random.default_rng(0), []

    def with_a_gap(sampler):
        completions = [replace(each, logprobs=generator.normal(each.logprobs, 0.7).tolist()) for each in step(sampler)]
        for each in sorted(completions, key=lambda each: (each.request, each.index)):
            sampled[-1].setdefault(tuple(each.token_ids), []).append(each.logprobs)
        return completions

    monkeypatch.setattr(EpisodeRunner, "play", lambda *given: sampled.append({}) or play(*given))  # once a batch
    monkeypatch.setattr(Sampler, "step", with_a_gap)
    ours = {f"importance_sampling_{key}": value for key, value in correction.items()}
    theirs = {f"vllm_{key}": value for key, value in ({"importance_sampling_mode": "token_truncate"} | ours).items()}
    batches, our_gradients = run_ours(folder, tmp_path / "ours", options | ours, monkeypatch)
    history, gradients = run_trl(folder, tmp_path / "trl", options | theirs, batches, sampled)
    lines = metrics_of(tmp_path / "ours")
    for steps in (lines, history):
        assert any(0 < each.get(OUT_OF_BOUNDS, 0) < 1 for each in steps) == correction.get("correction", True)
    assert_same_steps(lines, history, our_gradients, gradients, options)


FAMILIES = {
    "olmo2": {},
    "olmo3": {"sliding_window": 6},
    "phi3": {"partial_rotary_factor": 0.75},
    "gemma3": {"sliding_window": 6},
    "gemma4_text": {},
    "qwen3_5_text": {"num_hidden_layers": 3},
    "lfm2": {"num_hidden_layers": 3},
}
MODELS = {
    **{family: (family, settings) for family, settings in FAMILIES.items()},
    **{f"{family}, experts": (family, settings) for family, settings in mixtures.FAMILIES.items()},
    **{f"{family}, router loss": (family, mixtures.settings(family)) for family in mixtures.WITH_ROUTER_LOSS},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_other_families_take_trls_steps(tmp_path, monkeypatch, name):
    (family, settings), options = MODELS[name], {"num_iterations": 2}
    folder = tiny.save_model(tmp_path / "model", family, **settings)
    transformers.GenerationConfig(eos_token_id=ENDS, pad_token_id=2).save_pretrained(folder)
    batches, our_gradients = run_ours(folder, tmp_path / "ours", options, monkeypatch)
    history, gradients = run_trl(folder, tmp_path / "trl", options, batches)
    losses = [[step["loss"] for step in steps] for steps in (metrics_of(tmp_path / "ours"), history)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4, abs=2e-5)
    for ours, theirs in zip(our_gradients, gradients, strict=True):
        assert ours.keys() == theirs.keys()
        assert oracle.error(*(torch.cat([each[name].flatten() for name in theirs]) for each in (ours, theirs))) < 1e-4
