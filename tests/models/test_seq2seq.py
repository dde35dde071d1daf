"""Encoder-decoder models against transformers and PEFT."""

import json
import shutil
from functools import cache

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import packtrain
from packtrain import Engine, Example, Sampler, UsageError
from packtrain.cli.main import main
from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.models.fallback.padding import grouped, pairs_of
from packtrain.models.fallback.seq2seq import Stacks
from tests.support import oracle, ranks, seq2seq, tiny
from tests.support.bf16 import assert_as_accurate_as_eager, assert_whole_gradient_as_accurate_as_eager
from tests.support.faults import on_call, raiser
from tests.support.runs import events_of, metrics_of, repeatable_metrics_of

FAMILIES = ["t5", "flan", "bart"]
LENGTHS = [(1, 1), (40, 3), (2, 50), (12, 9), (11, 10), (13, 8), (60, 60), (5, 4), (4, 4)]  # BART has 64 positions
EXAMPLES = seq2seq.pairs(LENGTHS)
ROWS = seq2seq.rows(10)
EXACT = {"dtype": "float32", "learning_rate": 3e-3, "adam_epsilon": 1e-4}
RUN = EXACT | {"batch_size": 4, "max_steps": 3, "lr_scheduler_type": "constant", "full_determinism": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return cache(lambda family: seq2seq.save_model(tmp_path_factory.mktemp(family), family))


def lines_of(capsys, *words):
    assert main([*map(str, words)]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def assert_gives_what_transformers_does(engine, folder):
    model, tokenizer = seq2seq.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    expected = torch.cat([seq2seq.row_logprobs(model, tokenizer, row) for row in ROWS[:3]])
    assert oracle.error(torch.cat(engine.logprobs(ROWS[:3])), expected) < 1e-5


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in (*FAMILIES, "mt5", "marian", "pegasus")),
        *((family, {"micro_batch_tokens": 48, "recompute": "blocks"}) for family in ("t5", "bart")),
    ],
)
def test_a_step_equals_a_plain_loop(base, family, options):
    actual = oracle.engine_loss_and_gradients(Engine(base(family), dtype="float32", **options), EXAMPLES)
    if family == "marian":  # which shows its shared embeddings under another name
        actual[1]["model.shared.weight"] = actual[1].pop("model.encoder.embed_tokens.weight")
    oracle.assert_same_step(actual, seq2seq.loss_and_gradients(seq2seq.load(base(family)), EXAMPLES))


def test_the_fused_kernels_take_the_bias_of_bart(base, route):
    actual = oracle.engine_loss_and_gradients(Engine(base("bart"), dtype="float32"), EXAMPLES[3:6])
    oracle.assert_same_step(actual, seq2seq.loss_and_gradients(seq2seq.load(base("bart")), EXAMPLES[3:6]))


def test_sequences_that_begin_alike_share_nothing_and_one_may_be_unscored(base):
    tokens = [5, 6, 7, 8, 9]
    sequences = [(tokens, [0, 0, 1, 1, 1]), (tokens[:2], [0, 0]), (tokens, [0, 0, 0, 1, 1])]
    (actual,) = Engine(base("t5"), dtype="float32").logprobs([Example.of(*sequences)])
    model = seq2seq.load(base("t5"))
    expected = torch.cat([seq2seq.target_logprobs(model, tokens[:start], tokens[start:]) for start in (2, 3)])
    assert oracle.error(actual, expected) < 1e-5


@given(st.lists(st.tuples(st.integers(1, 600), st.integers(1, 600)), max_size=60))
def test_padding_adds_at_most_a_quarter(lengths):
    pairs = pairs_of([*map(sum, lengths)], [source for source, _ in lengths])
    groups = grouped(pairs)
    assert sorted(pair for group in groups for pair in group.pairs) == pairs
    assert sum(len(each.pairs) * (each.source + each.target) for each in groups) <= 1.25 * sum(map(sum, lengths))


def test_pairs_of_similar_lengths_take_one_call(base):
    engine, calls = Engine(base("t5")), []
    engine.model.hf_model.register_forward_pre_hook(lambda *_: calls.append(1))
    engine.logprobs(seq2seq.pairs([(20 + number % 4, 10 - number % 3) for number in range(12)]))
    assert len(calls) == 1


def test_master_weights_start_from_the_embeddings_under_any_stored_name(base):
    engine = Engine(base("bart"), dtype="bfloat16", master_weights=True)
    (master,) = (each for each in engine.optimizer.pieces() if each.name == "model.shared.weight.master")
    stored = load_file(base("bart") / "model.safetensors")["model.decoder.embed_tokens.weight"]
    assert torch.equal(master.values.cpu(), stored)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_result_keeps_the_files_of_its_base(base, family, tmp_path):
    engine = Engine(base(family), **EXACT)
    engine.forward_backward(ROWS)
    engine.step()
    engine.save(tmp_path)
    before, after = (load_file(each / "model.safetensors") for each in (base(family), tmp_path))
    assert before.keys() == after.keys()
    unchanged = [name for name in before if torch.equal(before[name], after[name]) and "k_proj.bias" not in name]
    assert all("EncDecAttention.relative" in name or name == "final_logits_bias" for name in unchanged)
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        assert json.loads((tmp_path / name).read_text()) == json.loads((base(family) / name).read_text())
    assert_gives_what_transformers_does(engine, tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_equals_peft_and_merges(base, family, tmp_path):
    norms = ["layernorm_embedding"] if family == "bart" else []
    engine = Engine(base(family), lora_r=4, lora_modules_to_save=norms, **EXACT)
    engine.forward_backward(ROWS)
    engine.step(0.05)
    engine.save(adapter := tmp_path / "adapter")
    assert peft.PeftConfig.from_pretrained(adapter).task_type == "SEQ_2_SEQ_LM"
    loss, gradients = seq2seq.loss_and_gradients(seq2seq.load(adapter), EXAMPLES)
    gradients = {name.replace(".modules_to_save", ""): each for name, each in gradients.items()}
    oracle.assert_same_step(oracle.engine_loss_and_gradients(Engine(adapter, **EXACT), EXAMPLES), (loss, gradients))
    merged = tmp_path / "merged"
    assert main(["export", str(adapter), "--output-dir", str(merged)]) == 0
    assert load_file(merged / "model.safetensors").keys() == load_file(base(family) / "model.safetensors").keys()
    assert_gives_what_transformers_does(engine, merged)


def test_lora_dropout_does_not_depend_on_the_groups(base):
    def second_step(**options):
        engine = Engine(base("t5"), lora_r=4, **EXACT | {"lora_dropout": 0.3} | options)
        engine.forward_backward(EXAMPLES[3:6])
        engine.step(0.05)
        return oracle.engine_loss_and_gradients(engine, EXAMPLES[3:6])

    whole = second_step()
    oracle.assert_same_step(second_step(micro_batch_tokens=16, recompute="blocks"), whole, 1e-3)
    assert oracle.error(second_step(lora_dropout=0.0)[0], whole[0]) > 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_added_tokens_are_trained_and_a_head_of_its_own_stays_so(base, family, tmp_path):
    (tokens := tmp_path / "tokens.txt").write_text("\n".join(f"<new{number}>" for number in range(50)))
    engine = Engine(base(family), add_tokens=tokens, **EXACT)
    engine.forward_backward([{"prompt": "the <new49>", "completion": "<new48> boat"}])
    engine.step()
    engine.save(tmp_path / "grown")
    assert_gives_what_transformers_does(engine, tmp_path / "grown")
    old, new = (seq2seq.load(each).lm_head.weight for each in (base(family), tmp_path / "grown"))
    assert len(new) > len(old)
    assert (new[:300] - old[:300]).abs().max() < 0.004


@pytest.mark.parametrize(("family", "options"), [("flan", {}), ("bart", {"lora_r": 4, "lora_dropout": 0.1})])
def test_a_resumed_run_repeats_an_unbroken_one(base, tmp_path, family, options):
    packtrain.sft(base(family), ROWS, tmp_path / "whole", **RUN, **options)
    for steps in (1, 3):
        packtrain.sft(base(family), ROWS, tmp_path / "parts", resume=True, **RUN | {"max_steps": steps}, **options)
    assert repeatable_metrics_of(tmp_path / "parts") == repeatable_metrics_of(tmp_path / "whole")


def test_a_step_that_runs_out_of_memory_is_repeated(base, tmp_path, monkeypatch):
    packtrain.sft(base("t5"), ROWS, tmp_path / "calm", **RUN)
    on_call(monkeypatch, Stacks, "hidden", [3], raiser(torch.OutOfMemoryError))
    packtrain.sft(base("t5"), ROWS, tmp_path / "short", **RUN)
    assert len(events_of(tmp_path / "short", "out_of_memory")) == 1
    for ours, theirs in zip(metrics_of(tmp_path / "short"), metrics_of(tmp_path / "calm"), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)


def steps_on_ranks(_, jobs):
    results = []
    for folder, result, mesh, options in jobs:
        group = None if mesh is None else Ranks(mesh, torch.device("cpu"))
        engine = Engine(folder, ranks=group, micro_batch_tokens=64, **EXACT, **options)
        for examples in (EXAMPLES, EXAMPLES[3:4], EXAMPLES[:6]):  # unequal micro-batches, none, and unequal groups
            engine.forward_backward(examples)
            metrics = engine.step()
            results += metrics["loss"], metrics["grad_norm"]
        results.append(float(torch.cat(engine.logprobs(EXAMPLES)).sum()))
        engine.save(result)
    return results


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one(base, tmp_path):
    sharded, lora = MeshShape(shards=2), {"lora_r": 4, "lora_dropout": 0.1}
    cases = [("t5", sharded, {}), ("flan", sharded, {"recompute": "blocks"}), ("bart", sharded, {})]
    cases += [("t5", sharded, lora), ("bart", sharded, lora | {"recompute": "blocks"}), ("t5", MeshShape(2), {})]
    two = [(base(name), tmp_path / f"two{at}", mesh, options) for at, (name, mesh, options) in enumerate(cases)]
    one = [(base(name), tmp_path / f"one{at}", None, options) for at, (name, _, options) in enumerate(cases)]
    expected = steps_on_ranks(0, one)
    for actual in ranks.spawn(steps_on_ranks, 2, tmp_path, two):
        assert actual == pytest.approx(expected, rel=1e-4)
    for at in range(len(cases)):
        ours, theirs = (load_file(*(tmp_path / f"{name}{at}").glob("*.safetensors")) for name in ("two", "one"))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["flan", "bart"])
def test_greedy_tokens_are_those_of_transformers(base, family, tmp_path, monkeypatch):
    folder = shutil.copytree(base(family), tmp_path / "model")
    if family == "bart":
        transformers.GenerationConfig.from_pretrained(
            folder, forced_bos_token_id=seq2seq.BOS, num_beams=4, min_length=5
        ).save_pretrained(folder)
    model, tokenizer = seq2seq.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    sampler, prompts = Sampler(folder, dtype="float32"), [row["prompt"] for row in ROWS[:5]]
    on_call(monkeypatch, type(sampler._policy.model.hf_model), "forward", [4], raiser(torch.OutOfMemoryError))
    for prompt, ours in zip(prompts, sampler.generate(prompts, temperature=0, max_new_tokens=6), strict=True):
        source = tokenizer(prompt, return_tensors="pt").input_ids
        assert ours.token_ids == model.generate(source, max_new_tokens=6, num_beams=1, min_length=0)[0, 1:].tolist()
        expected = seq2seq.target_logprobs(model, source[0].tolist(), ours.token_ids).tolist()
        if family == "bart":
            expected[0] = 0
        assert ours.logprobs == pytest.approx(expected, abs=1e-4)


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(base):
    sampler, prompts = Sampler(base("t5"), dtype="float32"), [row["prompt"] for row in ROWS[:3]]
    settings = {"temperature": 0.7, "top_k": 20, "max_new_tokens": 5, "ignore_eos": True}
    together = sampler.generate(prompts, seed=[1, 2, 3], **settings)
    same, other = sampler.generate([prompts[1]] * 2, seed=[2, 9], **settings)
    assert together[1].token_ids == same.token_ids != other.token_ids
    encoded = seq2seq.tokenizer()(prompts[1]).input_ids
    example = Example.of((encoded + same.token_ids, [0] * len(encoded) + [1] * 5))
    (expected,) = Engine(base("t5"), dtype="float32").logprobs([example], temperature=0.7)
    assert same.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_long_source_is_answered_in_part_only_on_request(base, tmp_path, capsys):
    source = "the boat " * 60
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"prompt": source}])
    (line,) = lines_of(capsys, "generate", "--model", base("bart"), "--data", data)
    assert line == {"row": 1, "dropped": "longer than --max-length"}
    with pytest.raises(UsageError, match=r"Prompt 1: longer than --max-length\. Shorten it"):
        Sampler(Engine(base("bart"))).generate([source])
    assert Sampler(Engine(base("bart"), long_chats="cut")).generate([source], max_new_tokens=1)[0].token_ids


def test_the_source_and_the_target_each_have_all_the_positions(base, tmp_path, capsys):
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"prompt": "the boat " * 60, "completion": "red dawn " * 60}])
    (scored,) = lines_of(capsys, "score", "--model", base("bart"), "--data", data)
    assert (scored["tokens"], scored["cut"]) == (64, True)
    (written,) = lines_of(
        capsys, "generate", "--model", base("bart"), "--data", data, "--ignore-eos", "--long-chats", "cut"
    )
    assert (len(written["token_ids"]), written["cut"], written["finish_reason"]) == (64, True, "length")
    with pytest.raises(UsageError, match="has 65 tokens, and the model 64 positions"):
        Engine(base("bart")).logprobs(seq2seq.pairs([(3, 65)]))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_plan_counts_the_parameters_and_both_lengths(base, family, tmp_path, capsys):
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"prompt": "the boat " * 60, "completion": "red dawn " * 60}])
    for more in ([], ["--data", str(data)]):
        assert main(["plan", "--model", str(base(family)), "--gpu", "h100", "--max-length", "50", "--json", *more]) == 0
        plan = json.loads(capsys.readouterr().out)
        assert plan["largest_example_tokens"] == 100
        assert plan["parameters"] == seq2seq.load(base(family)).num_parameters()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dpo --data pairs.jsonl --output-dir run", "is an encoder-decoder model, and dpo needs a causal"),
        ("grpo --data rows.jsonl --output-dir run --reward number", "and grpo needs a causal"),
        ("distill --data rows.jsonl --output-dir run --teacher-model m", "and distill needs a causal"),
        ("sft --data rows.jsonl --output-dir run --lora-r 2 --add-tokens tokens.txt", "cannot hold its embeddings"),
        ("sft --data rows.jsonl --output-dir run --lora-r 2 --lora-modules-to-save lm_head", "names lm_head.weight"),
        ("sft --data rows.jsonl --output-dir run --lora-r 2 --lora-modules-to-save decoder", "decoder.embed_tokens"),
        ("sft --data rows.jsonl --output-dir run --router-aux-loss-coef 0.1", "Leave out --router-aux-loss-coef"),
        ("score --data pairs.jsonl", "is a preference pair"),
        ("data --data rows.jsonl --export run", "--export needs a causal"),
        ("generate --prompt a --base64", "--base64 needs a causal"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(base, tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"answer": "a"} for row in ROWS] if "grpo" in line else ROWS)
    tiny.write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    (tmp_path / "tokens.txt").write_text("<new>")
    assert main([*line.split(), "--model", str(base("t5"))]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run/run.json").exists()


def test_an_adapter_that_holds_the_head_is_refused(base, tmp_path):
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", modules_to_save=["lm_head"])
    peft.get_peft_model(seq2seq.load(base("t5")), config).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"it holds lm_head\.weight"):
        Engine(tmp_path)


def test_a_model_whose_own_loss_differs_is_refused(tmp_path):
    folder = seq2seq.save_model(tmp_path, "mbart")  # its decoder starts with the target's last token
    with pytest.raises(UsageError, match="padded pairs with the fused head do not give its own loss"):
        Engine(folder, dtype="float32").prepare()
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"src_lang": None, "tgt_lang": None}))
    with pytest.raises(UsageError, match="language codes"):
        Engine(folder)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_in_bf16_is_as_accurate_as_eager(base, family, tmp_path):
    engine = Engine(base(family), dtype="bfloat16")
    engine.save(tmp_path)  # rounded, so that the reference has the same weights
    # T5 has a ReLU, and BART a bias on its keys, whose gradient is nothing but rounding.
    check = assert_as_accurate_as_eager if family == "flan" else assert_whole_gradient_as_accurate_as_eager
    check(oracle.engine_loss_and_gradients(engine, EXAMPLES), tmp_path, EXAMPLES, seq2seq)
    (completion,) = Sampler(engine).generate(["the red boat"], temperature=0, max_new_tokens=4, ignore_eos=True)
    source = seq2seq.tokenizer(adds_bos=family == "bart")("the red boat").input_ids
    expected = seq2seq.target_logprobs(seq2seq.load(tmp_path), source, completion.token_ids)
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=0.2)
