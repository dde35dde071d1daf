"""The standard for a step in bf16 on a GPU."""

import torch

from tests.support import oracle

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
ATTENTION = "_attend_key_gradient" if ON_HOPPER else "flash_bwd"  # a kernel of its backward pass


def assert_as_accurate_as_eager(actual, folder, examples, reference=oracle):
    """Against fp64, each gradient's error is at most twice that of transformers in bf16."""
    exact, eager = (
        reference.loss_and_gradients(reference.load(folder, dtype).cuda(), examples)
        for dtype in (torch.float64, torch.bfloat16)
    )
    assert oracle.error(actual[0], exact[0]) < 2e-3
    for name, truth in exact[1].items():
        assert oracle.error(actual[1][name], truth) <= 2 * oracle.error(eager[1][name], truth), name


def flat(gradients, names):
    return torch.cat([gradients[name].double().flatten() for name in names])


def assert_whole_gradient_as_accurate_as_eager(actual, folder, examples, reference=oracle):
    """Taken whole, where rounding may send a token to another expert or across a ReLU's kink."""
    exact, eager = (
        reference.loss_and_gradients(reference.load(folder, dtype).cuda(), examples)
        for dtype in (torch.float32, torch.bfloat16)
    )
    truth, ours, theirs = (flat(each[1], exact[1]) for each in (exact, actual, eager))
    assert oracle.error(actual[0], exact[0]) < 5e-3
    assert oracle.error(ours, truth) <= 2 * oracle.error(theirs, truth)
