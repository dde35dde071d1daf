"""Attention through cuDNN's front end, if installed. A ragged cuDNN graph is built for upper bounds on the sizes."""

import logging
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtrain.batch import Layout
from packtrain.errors import first_line
from packtrain.ops.attention.contract import QKV, AttentionParams, Sizes, rounded_up

logger = logging.getLogger(__name__)

LEAST_BOUND = 8192  # on tokens and keys; bounds are powers of two, so that few graphs are built
HEAD_MULTIPLE = 16  # at other head sizes cuDNN ignores the bounds, and sizes every segment as the longest
_DENSE_MULTIPLE, DENSE_FROM = 256, 8192
_MOST_DENSE_ELEMENTS = 1 << 27  # of the queries in one call, unless a single KV head has more
_OF_KEYS = ("k", "v", "dK", "dV")


class _Problem(NamedTuple):
    device: torch.device
    segments: int
    longest: int
    tokens: int  # like `keys`, it sizes the workspace
    keys: int
    heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    is_tree: bool
    is_backward: bool


def why_not(layout: Layout, sizes: Sizes) -> str | None:
    keys = sum(segment.keys for segment in layout.segments)
    if Dense.suits(layout):
        elements = keys * sizes.heads // dense_parts(keys, *sizes[:3]) * sizes.head_dim
    else:
        elements = rounded_up(keys, LEAST_BOUND) * sizes.heads * sizes.head_dim
    if elements >= 2**31:
        return "counts elements in 32 bits"
    if sizes.head_dim % HEAD_MULTIPLE:
        return f"needs a head size that is a multiple of {HEAD_MULTIPLE}"
    if torch.are_deterministic_algorithms_enabled():
        return "adds in no fixed order, which --full-determinism forbids"
    return _opened(sizes.device)[1]


@cache
def _opened(device: torch.device) -> tuple[Any, str | None]:
    """Returns cuDNN's handle and None, or None and the reason why there is no handle."""
    if find_spec("cudnn") is None:
        logger.info("Sequences this long train faster with: pip install 'packtrain[cudnn]'")
        return None, "needs pip install 'packtrain[cudnn]'"
    try:
        with torch.cuda.device(device):
            return import_module("cudnn").create_handle(), None
    except (ImportError, OSError, RuntimeError) as error:
        logger.warning("cuDNN cannot be used, so long sequences are slower: %s", first_line(error))
        return None, f"cannot start: {first_line(error)}"


@cache
def _built(problem: _Problem) -> tuple[Any, dict[str, Any]]:
    """Builds the cuDNN graph for ragged sequences. Returns it with its tensors by name."""
    graph, types = _new_graph(problem.device), import_module("cudnn").data_type
    named: dict[str, Any] = {}

    def integers(name: str, count: int) -> Any:
        named[name] = graph.tensor(dim=[count, 1, 1, 1], stride=[1, 1, 1, 1], data_type=types.INT32)
        return named[name]

    def ragged(name: str, result: Any = None) -> Any:
        width, dtype = (1, types.FLOAT) if name == "stats" else (problem.head_dim, types.BFLOAT16)
        heads = problem.num_kv_heads if name in _OF_KEYS else problem.heads
        shape = [problem.segments, heads, problem.longest, width]
        strides = [problem.longest * heads * width, width, heads * width, 1]
        if result is None:
            named[name] = graph.tensor(dim=shape, stride=strides, data_type=dtype)
        else:
            named[name] = result.set_output(True).set_dim(shape).set_stride(strides).set_data_type(dtype)
        named[name].set_ragged_offset(integers(f"{name} offsets", problem.segments + 1))
        return named[name]

    common = {name: ragged(name) for name in "qkv"} | {
        "seq_len_q": integers("query counts", problem.segments),
        "seq_len_kv": integers("key counts", problem.segments),
        "use_causal_mask_bottom_right" if problem.is_tree else "use_causal_mask": True,
        "use_padding_mask": True,
        "attn_scale": problem.scale,
    }
    if problem.is_backward:
        totals = {"max_total_seq_len_q": problem.tokens, "max_total_seq_len_kv": problem.keys}
        results = graph.sdpa_backward(**common, **totals, **{name: ragged(name) for name in ("o", "dO", "stats")})
    else:
        results = graph.sdpa(**common, generate_stats=True)
    for name, result in zip(("dQ", "dK", "dV") if problem.is_backward else ("o", "stats"), results, strict=True):
        ragged(name, result)
    _build(graph)
    return graph, named


@cache
def _built_for_one(
    device: torch.device, scale: float, layouts: tuple[tuple[str, torch.Size, tuple[int, ...]], ...]
) -> tuple[Any, dict[str, Any]]:
    """Builds the dense cuDNN graph for one sequence, with each tensor's exact shape and strides."""
    graph, types = _new_graph(device), import_module("cudnn").data_type
    described = {
        name: ([1, heads, tokens, width], [tokens * strides[0], strides[1], strides[0], 1])
        for name, (tokens, heads, width), strides in layouts
    }
    described["stats"] = (shape := described["stats"][0]), [shape[1] * shape[2], shape[2], 1, 1]
    dtypes = dict.fromkeys(described, types.BFLOAT16) | {"stats": types.FLOAT}
    outputs = ("dQ", "dK", "dV") if "dO" in described else ("o", "stats")
    named = {
        name: graph.tensor(dim=shape, stride=strides, data_type=dtypes[name])
        for name, (shape, strides) in described.items()
        if name not in outputs
    }
    attend = graph.sdpa_backward if "dO" in described else partial(graph.sdpa, generate_stats=True)
    for name, result in zip(outputs, attend(**named, use_causal_mask=True, attn_scale=scale), strict=True):
        shape, strides = described[name]
        named[name] = result.set_output(True).set_dim(shape).set_stride(strides).set_data_type(dtypes[name])
    _build(graph)
    return graph, named


def _new_graph(device: torch.device) -> Any:
    cudnn = import_module("cudnn")
    types = cudnn.data_type
    return cudnn.pygraph(
        io_data_type=types.BFLOAT16,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=_opened(device)[0],
    )


def _build(graph: Any) -> None:
    graph.build([import_module("cudnn").heur_mode.A])  # on long sequences, its other engines are twice as slow


def _run(graph: Any, named: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    device = tensors["q"].device
    workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device=device)
    handle, _ = _opened(device)
    import_module("cudnn").set_stream(handle, torch.cuda.current_stream(device).cuda_stream)
    graph.execute({named[name]: each for name, each in tensors.items()}, workspace, handle=handle)


def _execute(heads: QKV, offsets: Tensor, longest: int, scale: float, **others: Tensor) -> None:
    """Makes every tensor contiguous first: with any other stride, cuDNN's query gradient comes out wrong."""
    tokens, count, head_dim = heads.queries.shape
    keys, num_kv_heads, _ = heads.keys.shape
    bounds = offsets.shape[1] - 1, longest, rounded_up(tokens, LEAST_BOUND), rounded_up(keys, LEAST_BOUND)
    problem = _Problem(offsets.device, *bounds, count, num_kv_heads, head_dim, scale, keys > tokens, "dO" in others)
    tensors = {name: each.contiguous() for name, each in (dict(zip("qkv", heads, strict=True)) | others).items()}
    of_queries, of_keys = offsets[0] * (count * head_dim), offsets[1] * (num_kv_heads * head_dim)
    tensors |= {f"{name} offsets": of_keys if name in _OF_KEYS else of_queries for name in tensors}
    tensors |= {"stats offsets": offsets[0] * count, "query counts": offsets[0].diff(), "key counts": offsets[1].diff()}
    _run(*_built(problem), tensors)


def attend(heads: QKV, offsets: Tensor, longest: int, scale: float) -> tuple[Tensor, Tensor]:
    outputs = heads.queries.new_empty(heads.queries.shape)
    logsumexp = outputs.new_empty(outputs.shape[:2], dtype=torch.float32)
    _execute(heads, offsets, longest, scale, o=outputs, stats=logsumexp)
    return outputs, logsumexp


def attend_backward(
    heads: QKV, offsets: Tensor, longest: int, scale: float, outputs: Tensor, logsumexp: Tensor, grad: Tensor
) -> QKV:
    grads = QKV(*(each.new_empty(each.shape) for each in heads))
    results = dict(zip(("dQ", "dK", "dV"), grads, strict=True))
    _execute(heads, offsets, longest, scale, o=outputs, stats=logsumexp, dO=grad, **results)
    return grads


def dense_parts(tokens: int, heads: int, num_kv_heads: int, head_dim: int) -> int:
    """Into how many calls `Dense` divides the KV heads."""
    even = (parts for parts in range(1, num_kv_heads + 1) if num_kv_heads % parts == 0)
    return next((parts for parts in even if tokens * heads * head_dim <= parts * _MOST_DENSE_ELEMENTS), num_kv_heads)


class Dense(NamedTuple):
    """The kernel for a batch of one long sequence. cuDNN's dense kernels are a tenth faster than its ragged ones.

    Padding counts as a continuation of the sequence. Each length needs a cuDNN graph, which takes 0.15 s to build.

    A very long sequence is taken a few KV heads at a time, from contiguous copies. That divides cuDNN's workspace, and
    keeps its offsets within 32 bits, which those into the fused QKV are not. Beside the attention, copies cost nothing.
    """

    tokens: int

    @staticmethod
    def suits(layout: Layout) -> bool:
        tokens = sum(segment.length for segment in layout.segments)
        return layout.segments[0].length + layout.padding == tokens >= DENSE_FROM and not tokens % _DENSE_MULTIPLE

    def forward(self, heads: QKV, params: AttentionParams) -> tuple[Tensor, Tensor]:
        outputs = heads.queries.new_empty(heads.queries.shape)
        logsumexp = outputs.new_empty(outputs.shape[1], self.tokens, dtype=torch.float32).T
        self._execute(heads, params, {}, {"o": outputs}, logsumexp)
        return outputs, logsumexp

    def backward(
        self, heads: QKV, params: AttentionParams, outputs: Tensor, logsumexp: Tensor, grad: Tensor, grads: QKV
    ) -> Tensor:
        found = grads if self._parts(heads) > 1 else grads._replace(queries=torch.empty_like(outputs))
        results = dict(zip(("dQ", "dK", "dV"), found, strict=True))
        self._execute(heads, params, {"o": outputs, "dO": grad}, results, logsumexp.T.contiguous().T)
        return found.queries

    def _parts(self, heads: QKV) -> int:
        return dense_parts(self.tokens, heads.queries.shape[1], *heads.keys.shape[1:])

    def _execute(
        self, heads: QKV, params: AttentionParams, given: dict[str, Tensor], results: dict[str, Tensor], stats: Tensor
    ) -> None:
        """`stats` is the log-sum-exp, whose heads are contiguous blocks, so a part of it needs no copy."""
        given, stats = dict(zip("qkv", heads, strict=True)) | given, stats[..., None]
        if (parts := self._parts(heads)) == 1:
            _run_dense(given | {"q": heads.queries.contiguous(), "stats": stats} | results, params.scale)
            return
        for part in range(parts):
            tensors = {name: each.chunk(parts, 1)[part].contiguous() for name, each in given.items()}
            targets = {name: each.chunk(parts, 1)[part] for name, each in results.items()}
            tensors |= {name: each.new_empty(each.shape) for name, each in targets.items()}
            _run_dense(tensors | {"stats": stats.chunk(parts, 1)[part]}, params.scale)
            for name, target in targets.items():
                target.copy_(tensors[name])
            del tensors


def _run_dense(tensors: dict[str, Tensor], scale: float) -> None:
    layouts = tuple((name, each.shape, each.stride()) for name, each in tensors.items())
    _run(*_built_for_one(tensors["q"].device, scale, layouts), tensors)
