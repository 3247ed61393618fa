"""Look up the counterpart that a comparison matched with a tensor."""

from typing import NamedTuple

from opscope.analysis.compare.graph.value_distance import is_placeholder_error
from opscope.analysis.compare.result import CompareResult
from opscope.store.op_and_tensor import Tensor
from opscope.viewer.api.verdict_page import get_cached_analysis_result
from opscope.viewer.run_snapshot import RunSnapshot


class ComparedTensorPair(NamedTuple):
    reference: Tensor
    suspect: Tensor
    error: float | None
    """Relative L2, or None if it is undefined or unmeasured."""
    is_lower_bound: bool
    """Whether the elements of the two tensors are in a different order, so that `error` is only a lower bound."""


def find_reference_suspect_tensor_pair(
    snapshot: RunSnapshot, tensor: Tensor, side: str | None
) -> ComparedTensorPair | None:
    result = get_cached_analysis_result(snapshot) if snapshot.reference else None
    if not isinstance(result, CompareResult):
        return None
    for culprit in result.culprits:
        reference_tensor, suspect_tensor = culprit.reference_tensor, culprit.tensor
        if (
            reference_tensor
            and suspect_tensor
            and reference_tensor is not suspect_tensor
            and tensor == (reference_tensor if side else suspect_tensor)
        ):
            return ComparedTensorPair(reference_tensor, suspect_tensor, culprit.measured_error, False)
    prefix = "reference_" if side else ""
    rows = result.pairs[result.pairs[f"{prefix}value"] == tensor.id]
    for row in rows[rows[f"{prefix}rank"] == tensor.rank][:1]:
        reference_tensor = result.reference.tensor(int(row["reference_value"]), int(row["reference_rank"]))
        return ComparedTensorPair(
            reference_tensor,
            result.suspect.tensor(int(row["value"]), int(row["rank"])),
            None if is_placeholder_error(row["error"], row["gain"]) else float(row["error"]),
            bool(row["weak"]),
        )
    return None
