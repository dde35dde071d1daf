"""The memory that the backward pass of cuDNN's attention takes for a moment."""

from packtrain.data.demand import Demand
from packtrain.data.packing import KEYS_PER_TOKEN
from packtrain.kernels.attention import CUDNN_FROM_KEYS, cudnn, has_choice_of_kernels
from packtrain.kernels.attention.contract import rounded_up
from packtrain.memory.task import Setup, Task
from packtrain.models.families import Architecture

_BF16, _FP32 = 2, 4


def attention_workspace(task: Task, setup: Setup, tokens: int) -> float:
    """On one rank, for the worst micro-batch of up to `tokens`."""
    shape, demand = task.outline.shape, task.demand
    if shape is None or not _may_use_cudnn(task, shape):
        return 0
    dense, sharing = 0, _keys_for_a_token(demand)
    alone_from = max(setup.micro_batch_tokens, cudnn.LONE_FROM)
    if demand.per_token and task.replays(setup) and demand.trained.largest >= alone_from:
        dense = _dense(shape, tokens)
        if demand.trained.smallest >= alone_from and sharing == 1:  # every micro-batch is one long sequence
            return dense / task.grid.tensor
        tokens = alone_from  # at most, in the others
    keys = sharing * tokens
    if demand.per_token:  # a tree with more keys is split, and keys are padded to a multiple of the tokens
        keys = min(keys, KEYS_PER_TOKEN * setup.micro_batch_tokens + tokens)
    return max(dense, _ragged(shape, tokens, keys)) / task.grid.tensor


def _may_use_cudnn(task: Task, shape: Architecture) -> bool:
    suits = shape.attention_softcap is None and None in shape.windows and not shape.head_dim % cudnn.HEAD_MULTIPLE
    # A query sees half of its own run, and all of the trunk. Unless trees can be split, `largest` is a whole tree.
    is_long = (task.demand.trained.largest + task.demand.trees.trunk * task.demand.per_token) / 2 >= CUDNN_FROM_KEYS
    return task.is_tuned and suits and is_long and has_choice_of_kernels(task.gpu.capability[0], shape.head_dim)


def _keys_for_a_token(demand: Demand) -> int:
    """At most, since a trunk's keys are gathered for each of its branches."""
    forks, trunk = demand.trees
    if forks and 2 * trunk <= CUDNN_FROM_KEYS:
        return 2  # such a trunk is at most half of any path that is long enough for cuDNN
    return 1 + forks


def _dense(shape: Architecture, tokens: int) -> int:
    """The queries' gradient is summed in fp32. Grouped keys' and values' are first formed for each query head."""
    return (_FP32 + 2 * _BF16 * (shape.heads > shape.key_heads)) * shape.heads * shape.head_dim * tokens


def _ragged(shape: Architecture, tokens: int, keys: int) -> int:
    """The same gradients as in `_dense`, but each with room for fp32 and for a bound on its rows."""
    most_tokens, most_keys = (rounded_up(each, cudnn.LEAST_BOUND) for each in (tokens, keys))
    rows = most_tokens + 2 * most_keys * (shape.heads > shape.key_heads)
    gathered = 4 * _BF16 * shape.key_heads * keys * (keys > tokens)  # keys, values and their gradients
    return (_FP32 * shape.heads * rows + gathered) * shape.head_dim
