"""Plain transformers, one sequence at a time: what packtrain must equal."""

from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM


def load(folder, dtype=torch.float32):
    experts = {"experts_implementation": "eager"} if dtype == torch.float64 else {}  # the grouped matmul lacks fp64
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager", **experts)


def token_logprobs(model, tokens):
    """Of every token but the first.

    The softmax is in fp64. Over a real vocabulary torch's fp32 one on a CPU sums to about 1 + 1e-5, which moves
    SmolLM2's gradients by up to 1e-3: more than the tolerance that this reference has to decide.
    """
    ids = torch.tensor(tokens, dtype=torch.int64, device=model.device)
    logits = model(input_ids=ids[None], attention_mask=torch.ones_like(ids)[None], use_cache=False).logits[0, :-1]
    return (
        logits.double()
        .log_softmax(-1)
        .gather(1, ids[1:, None])[:, 0]
        .to(torch.promote_types(logits.dtype, torch.float32))
    )


def added_loss(model, tokens):
    """What the model adds to a sequence's mean cross-entropy, such as a router's loss."""
    text = model.config.get_text_config()
    if not (getattr(text, "output_router_logits", False) or getattr(text, "z_loss_coefficient", 0)):
        return 0
    ids = torch.tensor(tokens, dtype=torch.int64, device=model.device)
    outputs = model(input_ids=ids[None], labels=ids[None], use_cache=False)
    return outputs.loss - torch.nn.functional.cross_entropy(outputs.logits[0, :-1].float(), ids[1:])


def loss_and_gradients(model, examples):
    model.zero_grad()
    sequences = [sequence for example in examples for sequence in example.sequences]
    count, total = sum(int((weights[1:] != 0).sum()) for _, weights in sequences), 0.0
    for tokens, weights in sequences:
        loss = -(token_logprobs(model, tokens) * torch.tensor(weights[1:], device=model.device)).sum()
        loss = (loss + added_loss(model, tokens) * int((weights != 0).sum())) / count
        loss.backward()
        total += loss.item()
    names = {}  # a tied weight goes by the name of the embeddings
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.grad is not None and (parameter not in names or name.endswith("word_embeddings.weight")):
            names[parameter] = name
    return total, {name: parameter.grad for parameter, name in names.items()}


def engine_loss_and_gradients(engine, examples, *objective, count=None):
    """The same from an engine, read just before a step that moves nothing."""
    engine.forward_backward(examples, *objective)
    count = count or sum(example.num_scored for example in examples)
    gradients, update = {}, engine.optimizer.step

    def read_and_update(*arguments):  # only now have all sharded sums arrived
        gradients.update({each.name: each.view(engine.gradients.flat) / count for each in engine.gradients.slices})
        update(*arguments)

    with patch.object(engine.optimizer, "step", read_and_update):
        return engine.step(learning_rate=0)["loss"], gradients


def error(actual, expected):
    actual, expected = (torch.as_tensor(each, dtype=torch.float64).detach().cpu() for each in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))


def assert_same_step(actual, expected, tolerance=1e-4):
    """A gradient that is zero but for rounding, like that of a key's bias, is measured against the others."""
    assert error(actual[0], expected[0]) < tolerance, f"the loss is {actual[0]}, not {expected[0]}"
    assert actual[1].keys() >= expected[1].keys(), f"no gradient for {expected[1].keys() - actual[1].keys()}"
    noise = 1e-5 * max(float(gradient.norm()) for gradient in expected[1].values())
    for name, ours in actual[1].items():
        theirs = expected[1].get(name, torch.zeros_like(ours)).reshape(ours.shape)
        if max(float(theirs.norm()), float(ours.norm())) > noise:
            assert error(ours, theirs) < tolerance, f"{name} is off by {error(ours, theirs):.1e}"


@torch.no_grad()
def logprobs(model, examples):
    """Of the scored tokens, in the order of `Engine.logprobs`."""
    sequences = (sequence for example in examples for sequence in example.sequences)
    return torch.cat([token_logprobs(model, tokens)[weights[1:] != 0] for tokens, weights in sequences])
