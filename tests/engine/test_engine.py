from dataclasses import replace
from functools import partial

import pytest
import torch

from packtrain import Engine, Example, Objective, UsageError
from packtrain.engine.objective import CROSS_ENTROPY
from packtrain.ops.head import Head
from packtrain.ops.head_plan import Plan
from tests.support import oracle, tiny


@pytest.fixture
def engine(model_folder):
    return Engine(model_folder, dtype="float32", learning_rate=1e-2)


def weights_of(engine):
    return torch.cat([parameter.detach().flatten() for parameter in engine.model.parameters()])


@pytest.mark.parametrize("max_grad_norm", [0.0, 0.5])
def test_steps_equal_torch_adamw_with_clipping(model_folder, tmp_path, max_grad_norm):
    options = {"learning_rate": 3e-3, "weight_decay": 0.5, "adam_beta2": 0.95, "adam_epsilon": 1e-4}
    engine = Engine(model_folder, dtype="float32", max_grad_norm=max_grad_norm, micro_batch_tokens=30, **options)
    plain = oracle.load(model_folder)
    before = {name: parameter.detach().clone() for name, parameter in plain.named_parameters()}
    groups = [{"params": [p], "weight_decay": 0 if "norm" in name else 0.5} for name, p in plain.named_parameters()]
    optimizer = torch.optim.AdamW(groups, 3e-3, betas=(0.9, 0.95), eps=1e-4)
    for seed, lengths in enumerate([[20, 9, 14], [5, 30], [7]]):
        examples = tiny.documents(lengths, seed)
        loss, _ = oracle.loss_and_gradients(plain, examples)
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), max_grad_norm or torch.inf)
        optimizer.step()
        engine.forward_backward(examples)
        assert engine.step() == pytest.approx({"loss": loss, "grad_norm": float(norm)}, rel=1e-4)
    engine.save(tmp_path)
    for name, parameter in oracle.load(tmp_path).named_parameters():
        assert oracle.error(parameter - before[name], plain.get_parameter(name) - before[name]) < 1e-3, name


def test_two_scored_tokens_and_two_hundred_weigh_the_same_however_they_are_cut(model_folder, engine):
    short, long = Example.of(([4, 5, 6], [0, 1, 1])), Example.of((range(10, 211), [1] * 201))
    expected = oracle.loss_and_gradients(oracle.load(model_folder), [short, long])
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, [short, long]), expected)
    engine.forward_backward([short])
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, [long], count=202), expected)


def test_a_micro_batch_with_nothing_to_score_adds_nothing(model_folder):
    engine = Engine(model_folder, dtype="float32", micro_batch_tokens=1, weight_decay=0.1)
    unscored, scored = Example.of(([4, 5, 6], [0, 0, 0])), tiny.documents([9])
    before = weights_of(engine)
    for examples in ([unscored], []):
        engine.forward_backward(examples)
        assert engine.step() == {"loss": 0, "grad_norm": 0}
    assert torch.equal(weights_of(engine), before)
    expected = oracle.loss_and_gradients(oracle.load(model_folder), scored)
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, [unscored, *scored]), expected)


@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
def test_an_objective_over_whole_sequences_with_metrics(model_folder, micro_batch_tokens):
    def preference(logprobs, scored):
        chosen, rejected = scored.sequence_sums(logprobs).view(-1, 2).T
        margins = 0.05 * (chosen - rejected) * (1 + scored.sequence_ids[::2])
        return {"loss": -torch.nn.functional.logsigmoid(margins).sum(), "margin": margins.sum()}

    pairs, plain = [tiny.tree(6, [3, 5], seed=0), tiny.tree(11, [7, 2], seed=1)], oracle.load(model_folder)
    sums = [(oracle.token_logprobs(plain, t) * torch.tensor(w[1:])).sum() for pair in pairs for t, w in pair.sequences]
    margins = 0.05 * torch.stack([sums[0] - sums[1], 3 * (sums[2] - sums[3])])
    loss = -torch.nn.functional.logsigmoid(margins).mean()
    loss.backward()

    engine = Engine(model_folder, dtype="float32", micro_batch_tokens=micro_batch_tokens)
    objective = Objective(preference, count=lambda example: 1)
    expected = loss, {name: parameter.grad for name, parameter in plain.named_parameters()}
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, pairs, objective, count=2), expected)
    engine.forward_backward(pairs, objective)
    assert engine.step()["margin"] == pytest.approx(margins.mean().item(), rel=1e-4)


@pytest.mark.parametrize(
    "loss",
    [
        lambda logprobs, _: logprobs.sum() + torch.nan,  # only the loss
        lambda logprobs, _: (logprobs - logprobs.detach()).sqrt().sum(),  # only the gradient
    ],
)
@pytest.mark.parametrize("per_token", [False, True])
def test_a_non_finite_loss_or_gradient_never_reaches_the_weights(model_folder, engine, loss, per_token):
    examples, before = tiny.documents([9, 12]), weights_of(engine)
    engine.forward_backward(examples, Objective(loss, lambda example: 1, per_token))
    assert engine.step()["skipped"]
    assert torch.equal(weights_of(engine), before)

    untouched = Engine(model_folder, dtype="float32", learning_rate=1e-2)
    for each in (engine, untouched):
        each.forward_backward(examples)
        each.step()
    assert oracle.error(weights_of(engine) - before, weights_of(untouched) - before) < 1e-3


def test_a_failed_gradient_phase_can_be_repeated(model_folder):
    engine, examples, calls = Engine(model_folder, dtype="float32", micro_batch_tokens=1), tiny.documents([9, 12]), []

    def fail_once(*_):
        calls.append(None)
        if len(calls) == 2:
            raise torch.OutOfMemoryError

    engine.model.final.register_forward_hook(fail_once)
    with pytest.raises(torch.OutOfMemoryError):
        engine.forward_backward(examples)
    expected = oracle.loss_and_gradients(oracle.load(model_folder), examples)
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, examples), expected)


@pytest.mark.parametrize("loss_batches", [0, 1])
def test_a_step_that_never_reaches_the_blocks_has_none_of_the_last_ones_gradient(engine, loss_batches):
    examples, constant = tiny.documents([9, 12]), Objective(lambda *_: torch.zeros((), requires_grad=True), lambda _: 1)
    engine.forward_backward(examples)
    assert engine.step()["grad_norm"] > 0
    for _ in range(loss_batches):
        engine.forward_backward(examples, constant)
    assert engine.step() == {"loss": 0, "grad_norm": 0}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("starts_unscored", [False, True])
@pytest.mark.parametrize("plan", [None, Plan(4, 1 << 20), Plan(4, 64)])
def test_a_later_step_has_none_of_an_earlier_ones_gradient(
    tmp_path, monkeypatch, is_tied, per_token, starts_unscored, plan
):
    tiny.model("llama", tie_word_embeddings=is_tied).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("packtrain.layers.heads.Head", partial(Head, plan=plan))
    engine, examples = Engine(tmp_path, dtype="float32", micro_batch_tokens=16), tiny.documents([9, 12])
    objective = replace(CROSS_ENTROPY, per_token=per_token)
    oracle.engine_loss_and_gradients(engine, tiny.documents([30]), objective)
    if starts_unscored:
        engine.forward_backward([Example.of(([4, 5, 6], [0, 0, 0]))], objective)
    expected = oracle.loss_and_gradients(oracle.load(tmp_path), examples)
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, examples, objective), expected)


def test_a_partly_trained_head_beside_a_trained_projection_starts_each_step_from_zero(model_folder, tmp_path):
    (added := tmp_path / "tokens.txt").write_text("<new>")
    options = {"lora_r": 2, "lora_modules_to_save": "down_proj", "add_tokens": added}
    engine, examples = Engine(model_folder, dtype="float32", **options), tiny.documents([9, 12])
    first, second = (oracle.engine_loss_and_gradients(engine, examples) for _ in range(2))
    oracle.assert_same_step(second, first)


def test_an_update_is_counted_though_the_wait_for_its_numbers_is_interrupted(engine):
    def interrupt():
        raise KeyboardInterrupt

    engine.forward_backward(tiny.documents([9]))
    with pytest.raises(KeyboardInterrupt):
        engine.step(meanwhile=interrupt)
    assert engine.optimizer.updates == 1


def test_logprobs_come_back_in_order(model_folder):
    examples = [*tiny.documents([3, 25]), tiny.tree(8, [9, 2, 6]), Example.of(([1], [1])), *tiny.documents([14])]
    plain = oracle.load(model_folder)
    results = Engine(model_folder, dtype="float32", micro_batch_tokens=18).logprobs(examples)
    for example, result in zip(examples, results, strict=True):
        expected = [oracle.token_logprobs(plain, tokens)[weights[1:] != 0] for tokens, weights in example.sequences]
        torch.testing.assert_close(result, torch.cat(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("master_weights", [False, True])
def test_bf16_training_at_a_tiny_learning_rate_moves_as_fp32_does(model_folder, master_weights):
    moves, examples = [], tiny.documents([40, 40])
    for dtype in ("float32", "bfloat16"):
        engine = Engine(model_folder, dtype=dtype, learning_rate=5e-7, master_weights=master_weights)
        before = torch.cat([tensor_slice.weights.flatten() for tensor_slice in engine.gradients.slices]).double()
        for _ in range(100):
            engine.forward_backward(examples)
            engine.step()
        state = {piece.name: piece.values for piece in engine.optimizer.pieces()}
        after = [
            state.get(f"{tensor_slice.name}.master", tensor_slice.weights) for tensor_slice in engine.gradients.slices
        ]
        moves.append(torch.cat([each.flatten() for each in after]).double() - before)
    assert float(moves[0] @ moves[1] / (moves[0] @ moves[0])) == pytest.approx(1, abs=0.05 if master_weights else 0.15)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (lambda: [Example.of(([1, tiny.VOCABULARY], [1, 1]))], "Example 1: token 331 is outside"),
        (lambda: [Example.of(([1, -100], [1, 1]))], "weight of 0"),
        (lambda: [Example.of(([1, 2], [1]))], "a weight for each"),
        (lambda: [{"text": "a"}, {"text": ""}], "Example 2 has nothing to score"),
        (lambda: [tiny.chats(1)[0] | {"label": False}], "Example 1 is labelled as a bad answer"),
        (lambda: {"text": "a"}, "a list of examples"),
    ],
)
def test_bad_examples_are_named(engine, examples, message):
    with pytest.raises(UsageError, match=message):
        engine.forward_backward(examples())


def test_an_objective_must_return_sums(engine):
    with pytest.raises(UsageError, match="must return one sum"):
        engine.forward_backward(tiny.documents([9]), Objective(lambda logprobs, _: -logprobs, lambda example: 1))
