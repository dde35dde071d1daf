"""Times the output product with cross-entropy, forward and backward, for compare.py: packtrain's and each peer's."""

from contextlib import suppress
from functools import lru_cache, partial
from importlib import import_module

import torch
from plan import LOSS_SHAPES, is_own
from setting import DEVICE, JOB, WORKLOAD, serve
from torch.nn import functional

from packtrain import linear_cross_entropy
from packtrain.tools.bench.loss import LossProblem


def eager(hidden, weight, targets):
    return functional.cross_entropy(functional.linear(hidden, weight).float(), targets)


def cut_cross_entropy(hidden, weight, targets):
    import cut_cross_entropy

    return cut_cross_entropy.linear_cross_entropy(hidden, weight, targets, filter_eps=None)


def liger(hidden, weight, targets):
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(hidden, weight, targets)


def trl(hidden, weight, targets):
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as chunk

    return -ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, chunk, None, 1.0, ())[0].mean()


PEERS = {
    "eager": eager,
    "torch.compile": torch.compile(eager, dynamic=False),
    "trl": trl,
    "liger": liger,
    "cce": cut_cross_entropy,
}


@lru_cache(maxsize=1)
def problem_of(shape):
    """With its gradients in fp32."""
    width, vocabulary = (size // 64 if JOB["tiny"] else size for size in LOSS_SHAPES[shape])
    problem = LossProblem(WORKLOAD.tokens, width, vocabulary, DEVICE, torch.bfloat16)
    wide = [each.float().requires_grad_() for each in (problem.hidden, problem.weight)]
    return problem, torch.autograd.grad(eager(*wide, problem.targets), wide)


def measure(row):
    (problem, exact), name = problem_of(row["group"]), row["name"]
    loss = partial(linear_cross_entropy, scratch_bytes=int(name.split("+")[1]) << 20) if is_own(name) else PEERS[name]
    errors = [
        float((ours - truth).norm() / truth.norm()) for ours, truth in zip(problem.gradients(loss), exact, strict=True)
    ]
    return problem.measure(loss) | dict(zip(("hidden_error", "weight_error"), errors, strict=True))


if __name__ == "__main__":
    for module in ("cut_cross_entropy", "liger_kernel.transformers.functional", "trl.trainer.utils"):
        with suppress(Exception):  # only that peer's rows will fail
            import_module(module)
    serve(measure)
