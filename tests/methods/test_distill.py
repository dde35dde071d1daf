import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from trl.experimental.gkd import GKDTrainer

import packtrain
from packtrain import Engine, UsageError
from packtrain.cli.main import main
from packtrain.config.engine import EngineOptions
from packtrain.config.parsing import narrowed, parse
from packtrain.engine.model_choice import open_model
from packtrain.methods.distill.method import divergence_objective
from packtrain.methods.distill.options import DistillOptions
from packtrain.methods.distill.teacher import TeacherPass, teacher_options
from tests.support import faults, oracle, tiny
from tests.support.runs import metrics_of, repeatable_metrics_of

EXAMPLES = [*tiny.documents([2, 13]), tiny.tree(9, [4, 11])]
CHATS = tiny.chats(7)
SMALL = {"batch_size": 3, "max_completion_length": 5, "learning_rate": 3e-3, "max_steps": 4, "full_determinism": True}
WIDER = {"hidden_size": 72, "num_hidden_layers": 3}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), "qwen3", hidden_size=64, intermediate_size=128)


def one_step(student, teacher, **options):
    given = {"model": student, "teacher_model": teacher, "data": "rows", "output_dir": "run", "dtype": "float32"}
    parsed = parse(DistillOptions, given | {"max_length": 64} | options)
    engine = Engine(student, parsed=narrowed(parsed, EngineOptions))
    teaching = TeacherPass(open_model(str(teacher), teacher_options(parsed)), engine, parsed)
    objective = divergence_objective(teaching, parsed.temperature)
    evaluated = engine.evaluate(EXAMPLES, objective)["loss"]
    loss, gradients = oracle.engine_loss_and_gradients(engine, EXAMPLES, objective)
    assert evaluated == pytest.approx(loss, rel=1e-5)
    return loss, gradients


def by_trl(student, teacher, beta, temperature=1.0):
    """TRL's loss on each sequence alone, under the tokens' weights."""
    total, count = 0, sum(each.num_scored for each in EXAMPLES)
    for tokens, weights in (sequence for example in EXAMPLES for sequence in example.sequences):
        ids = torch.tensor(tokens, dtype=torch.int64)[None]
        ours, theirs = (each(input_ids=ids).logits[0, :-1, : tiny.VOCABULARY] for each in (student, teacher))
        terms = GKDTrainer.generalized_jsd_loss(ours, theirs.detach(), None, beta, temperature, reduction="none")
        total = total + terms.sum(1) @ torch.tensor(weights[1:]) / count
    total.backward()
    return total.item(), {name: each.grad for name, each in student.named_parameters() if each.grad is not None}


@pytest.mark.parametrize(
    ("student", "other", "beta", "options"),
    [
        (("llama", {}), ("qwen3", WIDER), 1, {}),
        (("qwen2", {"tie_word_embeddings": True}), ("gemma2", {"final_logit_softcapping": 5.0}), 0, {"temperature": 2}),
        (("qwen3_moe", {}), ("llama", WIDER | {"vocab_size": 384}), 0.3, {"micro_batch_tokens": 14}),
        (("llama", {"vocab_size": 384}), ("gpt2", {}), 1, {"recompute": "blocks"}),
        (("gpt2", {}), ("mixtral", {"output_router_logits": True}), 0.5, {}),
    ],
)
def test_a_step_equals_trls(tmp_path, student, other, beta, options):
    folders = [tiny.save_model(tmp_path / family, family, **settings) for family, settings in (student, other)]
    expected = by_trl(*map(oracle.load, folders), beta, options.get("temperature", 1))
    oracle.assert_same_step(one_step(*folders, beta=beta, **options), expected)


def test_the_students_own_base_teaches_with_the_adapter_off(model_folder, tmp_path, caplog):
    engine = Engine(model_folder, lora_r=4, learning_rate=0.03)
    engine.markers = [1, 5]  # rows of the head that the adapter trains too
    for _ in range(2):
        engine.forward_backward(EXAMPLES)
        engine.step()
    engine.save(adapter := tmp_path / "adapter")
    with caplog.at_level("INFO"):
        expected = one_step(adapter, shutil.copytree(model_folder, tmp_path / "copy"))
        assert "adapter off" not in caplog.text
        oracle.assert_same_step(one_step(adapter, model_folder), expected)
    assert "adapter off" in caplog.text
    assert expected[0] > 0.1


@pytest.mark.parametrize("option", ["teacher_load_in_4bit", "teacher_fp8"])
def test_a_rounded_teacher_gives_nearly_the_same_loss(model_folder, teacher, option, monkeypatch):
    monkeypatch.setattr("packtrain.ops.backend.has_fp8", lambda device: True)
    exact, rounded = (one_step(model_folder, teacher, **{option: flag})[0] for flag in (False, True))
    assert 1e-5 < abs(rounded / exact - 1) < 0.1


@pytest.mark.parametrize("options", [{"lmbda": 0, "beta": 0}, {"lmbda": 1, "lora_r": 16, "learning_rate": 0.02}])
def test_the_student_moves_towards_the_teacher(model_folder, teacher, tmp_path, options):
    settings = SMALL | {"max_steps": 8, "batch_size": 7, "eval_steps": 1, "learning_rate": 0.01} | options
    packtrain.distill(model_folder, CHATS, tmp_path, teacher_model=teacher, eval_data=CHATS, **settings)
    first, *_, last = metrics_of(tmp_path)
    assert last["eval_loss"] < 0.8 * first["loss"]


def test_mixed_steps_sample_from_the_prompts_that_rows_without_answers_give(model_folder, teacher, tmp_path):
    def run(name, rows, lmbda):
        settings = SMALL | {"batch_size": 7, "num_completions_to_log": 7, "lmbda": lmbda, "learning_rate": 0}
        packtrain.distill(model_folder, rows, tmp_path / name, teacher_model=teacher, **settings)
        return list(map(json.loads, (tmp_path / name / "completions.jsonl").read_text().splitlines()))

    mixed = run("mixed", CHATS, 0.5)
    sampled = run("sampled", [{"messages": row["messages"][:-1]} for row in CHATS], 1)
    assert mixed == [each for each in sampled if each["step"] in (2, 4)]
    assert mixed[0]["prompt"].endswith("<|im_start|>assistant\n")
    assert ["completions/mean_length" in each for each in metrics_of(tmp_path / "mixed")] == [False, True] * 2
    assert main(["report", str(tmp_path / "mixed"), "--output", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert "Step 4" in page
    assert "advantage <b>" not in page


def test_a_resumed_run_repeats_an_unbroken_one_and_needs_the_same_teacher(model_folder, teacher, tmp_path):
    teacher = shutil.copytree(teacher, tmp_path / "teacher")
    settings = SMALL | {"teacher_model": teacher, "lmbda": 0.5, "lr_scheduler_type": "constant"}
    packtrain.distill(model_folder, CHATS, tmp_path / "whole", **settings)
    for steps in (1, 4):
        packtrain.distill(model_folder, CHATS, tmp_path / "parts", resume=True, **settings | {"max_steps": steps})
    assert repeatable_metrics_of(tmp_path / "parts") == repeatable_metrics_of(tmp_path / "whole")
    weights = load_file(teacher / "model.safetensors")
    save_file({name: each * 2 for name, each in weights.items()}, teacher / "model.safetensors")
    with pytest.raises(UsageError, match="teacher have changed"):
        packtrain.distill(model_folder, CHATS, tmp_path / "parts", resume=True, **settings | {"max_steps": 5})


def test_a_run_resumes_after_the_teachers_own_run_has_moved_on(model_folder, job, tmp_path):
    job |= {"num_train_epochs": 1, "save_steps": 2}
    faults.die_in_step(3, **job)
    teacher, student = job["output_dir"], tmp_path / "student"
    settings = SMALL | {"teacher_model": teacher, "lmbda": 0, "lr_scheduler_type": "constant"}
    packtrain.distill(model_folder, CHATS, student, **settings | {"max_steps": 1})
    packtrain.sft(**job, resume=True)
    assert packtrain.distill(model_folder, CHATS, student, resume=True, **settings | {"max_steps": 2})["step"] == 2
    moved = shutil.move(teacher / "checkpoint-2", tmp_path / "moved")
    assert packtrain.distill(model_folder, CHATS, student, resume=True, teacher_model=moved, max_steps=3)["step"] == 3


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize("options", [{"lmbda": 0.5}, {"lmbda": 0, "sharding": "full"}])
def test_two_ranks_take_the_steps_of_one(model_folder, teacher, tmp_path, options):
    settings = SMALL | {"teacher_model": teacher, "adam_epsilon": 1e-4}  # the third step has one row
    packtrain.distill(model_folder, CHATS, tmp_path / "one", lmbda=options["lmbda"], **settings)
    packtrain.distill(model_folder, CHATS, tmp_path / "two", nproc=2, **options, **settings)
    for ours, theirs in zip(*(repeatable_metrics_of(tmp_path / each) for each in ("one", "two")), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("has_more", ["teacher", "student"])
def test_another_vocabulary_is_refused(model_folder, tmp_path, has_more):
    other, tokenizer = shutil.copytree(model_folder, tmp_path / "other"), tiny.tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(other)
    student, teacher = (model_folder, other) if has_more == "teacher" else (other, model_folder)
    with pytest.raises(UsageError, match=r"another tokenizer, as for '<think>'. Choose another --teacher-model"):
        packtrain.distill(student, CHATS, tmp_path / "run", teacher_model=teacher)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"prompt": "the red"}], {"lmbda": 0.5}, "prompts without answers, which distill --lmbda 0.5 needs"),
        ([{"text": "the red boat"}], {"lmbda": 0.5}, "no prompt to sample from"),
        (CHATS, {"teacher_model": None}, "--teacher-model"),
        (CHATS, {"sharding": "full"}, "--sharding zero2 or replicated, or --lmbda 0"),
        (CHATS, {"batch_tokens": 99}, "--batch-size instead"),
        (CHATS, {"lora_r": 4}, "the student itself"),
        (CHATS, {"beta": 2}, "--beta cannot be 2"),
        (CHATS, {"teacher_fp8": True, "teacher_load_in_4bit": True}, "only one of"),
    ],
)
def test_mistakes_are_refused_before_a_folder_is_made(model_folder, tmp_path, rows, options, message):
    with pytest.raises(UsageError, match=message):
        packtrain.distill(model_folder, rows, tmp_path / "run", **{"teacher_model": model_folder} | options)
    assert not (tmp_path / "run").exists()


def test_a_head_that_cannot_be_fused_is_refused_before_a_step(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("packtrain.models.fallback.backbone.Backbone.logits", lambda _: None)
    with pytest.raises(UsageError, match="changes its logits in a way that distill lacks"):
        packtrain.distill(model_folder, CHATS, tmp_path / "run", teacher_model=tiny.save_model(tmp_path / "m", "gpt2"))
    assert not (tmp_path / "run").exists()


def test_the_plan_counts_the_teacher(model_folder, tmp_path, capsys):
    def parts(*flags):
        flags = "--method", "distill", "--model", str(model_folder), "--gpu", "h100", "--json", *flags
        assert main(["plan", "--max-length", "64", *flags]) == 0
        return json.loads(capsys.readouterr().out)["parts"]

    config = tiny.config("llama", hidden_size=1536, intermediate_size=4096, num_hidden_layers=8)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        size = sum(each.numel() for each in AutoModelForCausalLM.from_config(config).parameters())
    for flags, each in (([], 2), (["--teacher-fp8"], 1), (["--teacher-load-in-4bit", "--lmbda", "0"], 0.52)):
        assert parts("--teacher-model", str(tmp_path), *flags)["teacher"] == pytest.approx(each * size, rel=0.05)
    Engine(model_folder, lora_r=4).save(adapter := tmp_path / "adapter")
    assert parts("--teacher-model", str(model_folder), "--model", str(adapter))["teacher"] < 100_000
