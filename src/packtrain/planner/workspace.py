"""Bounds on a run's micro-batches, from which a sublayer works out its kernels' workspace, such as cuDNN's."""

import math

from packtrain.batch import KEYS_PER_TOKEN
from packtrain.data.workload import BatchWorkload, Workload
from packtrain.layers.sublayer import WorstBatch
from packtrain.ops.attention import CUDNN_FROM_KEYS_ON_TREES, cudnn
from packtrain.planner.task import MemoryConfig, Task

_EXAMPLES_COUNTED = 64


def worst_batch(task: Task, memory_config: MemoryConfig, tokens: int) -> WorstBatch:
    workload, limit = task.workload, memory_config.micro_batch_tokens
    sharing = _keys_for_a_token(workload)
    dense_tokens, dense_from = 0, max(limit, cudnn.DENSE_FROM)
    if workload.per_token and task.replays(memory_config) and workload.trained.largest >= dense_from:
        all_are_dense = workload.trained.smallest >= dense_from and sharing == 1
        dense_tokens, tokens = tokens, 0 if all_are_dense else dense_from
    keys = sharing * tokens
    if memory_config.offloads:  # no key is gathered
        has_lone_rows = workload.per_token or not workload.trees.forks
        dense_tokens, keys = tokens * (has_lone_rows and workload.trained.largest >= cudnn.DENSE_FROM), tokens
    elif workload.per_token:  # a tree with more keys is split, and keys are padded to a multiple of the tokens
        keys = min(keys, KEYS_PER_TOKEN * limit + tokens)
    # A query sees half of its own segment, and all of the trunk. Unless trees can be split, `largest` is a whole tree.
    keys_per_query = (workload.trained.largest + workload.trees.trunk * workload.per_token) / 2
    typical = BatchWorkload.of(workload.steps[0][:_EXAMPLES_COUNTED])
    scale = max(tokens, dense_tokens) / typical.tokens
    segments = math.ceil(scale * len(typical.segments))
    forks = math.ceil(scale * sum(segment.start > 0 for segment in typical.segments))
    counts = dense_tokens, tokens, keys, segments, forks
    return WorstBatch(task.gpu.capability[0], keys_per_query, *counts, saves_memory=memory_config.offloads)


def _keys_for_a_token(workload: Workload) -> int:
    """At most, since a trunk's keys are gathered for each of its branches."""
    forks, trunk = workload.trees
    if forks and 2 * trunk <= CUDNN_FROM_KEYS_ON_TREES:
        return 2  # such a trunk is at most half of any path that is long enough for cuDNN
    return 1 + forks
