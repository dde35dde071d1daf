"""`packtrain.patch` in other people's loops."""

import copy
import pickle

import accelerate
import peft
import pytest
import torch
import transformers

import packtrain
from packtrain import UsageError
from tests.support import oracle, shrinking, tiny

LENGTHS = [40, 5, 17, 31, 2, 28, 9, 33]
NO_DROPOUT = {"gpt2": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0), "opt": {"dropout": 0.0}}


def hf_model(model_type):
    built = shrinking.model(model_type, **NO_DROPOUT.get(model_type, {}))
    built.set_attn_implementation("eager")  # the only one with Gemma's softcap
    return built


def rows():
    generator = torch.Generator().manual_seed(0)
    tokens = [torch.randint(4, tiny.VOCABULARY, (length,), generator=generator).tolist() for length in LENGTHS]
    return [{"input_ids": each, "labels": [-100] * (len(each) // 2) + each[len(each) // 2 :]} for each in tokens]


def padded(some, side="right"):
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = side
    return transformers.DataCollatorForSeq2Seq(tokenizer)(some)


def step(model, batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return loss.item(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def trainer_log(model, folder, collate, **options):
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    options |= {"logging_steps": 1, "eval_strategy": "epoch", "learning_rate": 1e-3, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], save_strategy="no", **options)
    trainer = transformers.Trainer(model, arguments, collate, train_dataset=rows(), eval_dataset=rows())
    trainer.train()
    return [
        line[key] for line in trainer.state.log_history for key in ("loss", "grad_norm", "eval_loss") if key in line
    ]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("gemma2", {"gradient_checkpointing": True}),
        ("gpt2", {}),
        ("mixtral", {}),
        ("lfm2", {}),
    ],
)
def test_the_trainer_gives_the_unpatched_losses(tmp_path, model_type, options):
    expected = trainer_log(hf_model(model_type), tmp_path, padded, **options)
    assert len(expected) == 10
    actual = trainer_log(packtrain.patch(hf_model(model_type)), tmp_path, padded, **options)
    assert actual == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("model_type", ["mistral", "gpt2", "lfm2"])
def test_a_padding_free_batch_equals_the_padded_one(model_type):
    flattened = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows())
    oracle.assert_same_step(
        step(packtrain.patch(hf_model(model_type)), flattened), step(hf_model(model_type), padded(rows()))
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_and_logits_are_not_computed(side):
    model, batch, seen = packtrain.patch(hf_model("qwen3")), padded(rows(), side), []
    model.model.norm.register_forward_hook(lambda _, __, outputs: seen.append(outputs.shape[:2]))
    oracle.assert_same_step(step(model, batch), step(hf_model("qwen3"), batch))
    assert seen == [(1, sum(LENGTHS))]
    assert model(**batch).logits is None


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["v_proj", "lm_head"]])
def test_with_peft_and_lora_on_the_head(patch_first, targets):
    def wrapped(model):
        torch.manual_seed(0)
        settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, settings)

    model = wrapped(packtrain.patch(hf_model("llama"))) if patch_first else packtrain.patch(wrapped(hf_model("llama")))
    oracle.assert_same_step(step(model, padded(rows())), step(wrapped(hf_model("llama")), padded(rows())))


def test_nothing_else_changes(tmp_path):
    model, prompt = hf_model("llama"), torch.tensor([[5, 6, 7]])
    classes = {kind: dict(vars(kind)) for kind in map(type, model.modules())}
    generated, config = model.generate(prompt, max_new_tokens=5, do_sample=False), model.config.to_dict()
    assert packtrain.patch(packtrain.patch(model)) is model
    step(model, padded(rows()))

    assert {kind: dict(vars(kind)) for kind in map(type, model.modules())} == classes
    assert model.config.to_dict() == config
    assert model.training
    assert torch.equal(model.generate(prompt, max_new_tokens=5, do_sample=False), generated)
    assert hf_model("llama")(**padded(rows())).logits is not None
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(oracle.load(tmp_path).state_dict(), hf_model("llama").state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_trains_its_own_weights(duplicate):
    model = packtrain.patch(hf_model("llama"))
    expected = step(model, padded(rows()))
    model.zero_grad()
    oracle.assert_same_step(step(duplicate(model), transformers.DataCollatorWithFlattening()(rows())), expected)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_call_that_it_does_not_know_runs_unpatched_with_a_warning(caplog):
    outputs = packtrain.patch(hf_model("llama"))(**padded(rows()), output_hidden_states=True)
    assert len(outputs.hidden_states) == shrinking.LAYERS + 1
    assert "output_hidden_states runs unpatched" in caplog.text
    with torch.no_grad():
        packtrain.patch(hf_model("llama"))(
            **transformers.DataCollatorWithFlattening()(rows()), output_hidden_states=True
        )
    assert "documents in a row may see each other" in caplog.text


@pytest.mark.parametrize("model_type", ["opt", "gpt2"])
def test_positions_are_the_models_own(model_type):
    left = padded(rows(), "left")
    jumping = padded(rows()[:1]) | {"position_ids": torch.arange(40)[None] + 15 * (torch.arange(40) > 5)}
    for batch in (left, jumping):
        oracle.assert_same_step(step(packtrain.patch(hf_model(model_type)), batch), step(hf_model(model_type), batch))


def test_a_loss_that_is_changed_afterwards_is_not_ignored():
    model = packtrain.patch(shrinking.model("mixtral", output_router_logits=False))
    model.config.output_router_logits = True
    with pytest.raises(UsageError, match="output_router_logits changed after it was patched"):
        model(**padded(rows()))


def test_it_outlasts_accelerates_wrapping():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # it is one for the whole process
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    try:
        model = accelerator.prepare(packtrain.patch(hf_model("llama")))
        assert model(**padded(rows())).logits is None
        assert accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**padded(rows())).logits is None
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_what_is_no_causal_model_is_refused():
    for other in ("gpt2", torch.nn.Linear(2, 2), hf_model("llama").model):
        with pytest.raises(UsageError, match="takes a causal language model"):
            packtrain.patch(other)
