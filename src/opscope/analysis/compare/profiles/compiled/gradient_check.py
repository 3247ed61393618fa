"""Compare the gradients of one backward pass between the eager and the compiled run."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from opscope.analysis.compare.tensor_distance import estimate_tensor_distance, load_value_scan
from opscope.numerics.scan_result_type import ValueScan
from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run

_MAX_ANCESTORS = 100_000


class GradientPair(NamedTuple):
    reference: Tensor
    suspect: Tensor | None
    """None if the compiled run has no gradient of that shape left."""
    error: float
    """Relative L2, against the gradient's own norm or a share of the typical one, whichever is larger."""


def pair_gradients(reference: Run, suspect: Run, calls: tuple[dict[str, Any], ...], noise: float) -> list[GradientPair]:
    """Pair each eager gradient with the nearest compiled one of its shape: the two autograd graphs share no order.

    A gradient below `noise` times the typical magnitude counts as having that magnitude.
    """
    expected, actual = (
        list(map(run.tensor, call["outputs"])) for run, call in zip((reference, suspect), calls, strict=True)
    )
    scans = [load_value_scan(reference, tensor) for tensor in expected]
    norms = [scan.sketch_norm if scan else 0.0 for scan in scans]
    typical_rms = math.hypot(*norms) / math.sqrt(sum(tensor.size for tensor in expected) or 1)
    candidates_by_shape: defaultdict[tuple[int, ...], list[tuple[Tensor, ValueScan | None]]] = defaultdict(list)
    for tensor in actual:
        candidates_by_shape[tensor.shape].append((tensor, load_value_scan(suspect, tensor)))
    pairs = []
    for tensor, scan, norm in zip(expected, scans, norms, strict=True):
        scale = max(norm, noise * typical_rms * math.sqrt(tensor.size)) or 1.0
        distances = (
            (estimate_tensor_distance(tensor, scan, candidate, candidate_scan).error_norm, candidate)
            for candidate, candidate_scan in candidates_by_shape[tensor.shape]
        )
        error_norm, nearest = min(distances, key=lambda pair: pair[0], default=(norm, None))
        pairs.append(GradientPair(tensor, nearest, error_norm / scale))
    return pairs


def find_faulty_gradient_hook_operator(
    reference: Run, call: dict[str, Any], differing: list[Tensor], agreeing: list[Tensor]
) -> Op | None:
    """Return the first operator of a gradient hook that feeds the `differing` gradients and no `agreeing` one.

    Autograd's own operators carry the source line of their forward operator, or that of the call of `backward`.
    """
    cleared = _collect_ancestor_operators(reference, agreeing, call["op"])
    for operator_id, op in sorted(_collect_ancestor_operators(reference, differing, call["op"]).items()):
        forward = reference.find_op(op.forward) if op.forward is not None else None
        autograd_sites = {(call["file"], call["line"]), (forward.file, forward.line) if forward else None}
        if operator_id not in cleared and op.file and op.kind != "view" and (op.file, op.line) not in autograd_sites:
            return op
    return None


def _collect_ancestor_operators(run: Run, tensors: Iterable[Tensor], first_operator_id: int) -> dict[int, Op]:
    ancestors: dict[int, Op] = {}
    pending = list(tensors)
    while pending and len(ancestors) < _MAX_ANCESTORS:
        tensor = pending.pop()
        if tensor.op is None:
            pending += map(run.tensor, tensor.sources)
        elif tensor.op >= first_operator_id and tensor.op not in ancestors:
            op = ancestors[tensor.op] = run.op(tensor.op)
            pending += op.inputs
    return ancestors
