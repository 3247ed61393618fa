"""Access stored tensor elements, for exact differences and operator reruns."""

import numpy as np

from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode
from opscope.analysis.operator_rerunner import OperatorRerunner, make_placeholder_array
from opscope.numerics.local_error import LocalError
from opscope.numerics.tensor_difference import TensorDifference, Tolerance, compute_tensor_difference_metrics
from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run


class RankAccessor:
    """Looks up the stored operators and tensors of graph nodes and values, for one rank of one run."""

    def __init__(self, run: Run, rank: int) -> None:
        self.run, self.rank = run, rank
        self.has_tensors = run.has_tensors

    def get_operator(self, node: OperatorNode) -> Op:
        return self.run.op(node.id, self.rank)

    def get_tensor(self, value: GraphValue) -> Tensor:
        return self.run.tensor(value.id, self.rank)

    def load_elements(self, value: GraphValue, verify: bool = False) -> np.ndarray | None:
        if not self.has_tensors or value.scan is None or not value.scan.has_stored_elements:
            return None
        return self.get_tensor(value).numpy(verify)


class TensorAccess:
    def __init__(
        self, reference: RankAccessor, suspect: RankAccessor, reruns: OperatorRerunner, is_exhaustive: bool
    ) -> None:
        self.reference, self.suspect, self.reruns = reference, suspect, reruns
        self.has_tensors = reference.has_tensors and suspect.has_tensors
        self.is_exhaustive = is_exhaustive

    def compute_exact_difference(
        self, reference_value: GraphValue, suspect_value: GraphValue, tolerance: Tolerance | None = None
    ) -> TensorDifference | None:
        if not self.has_tensors or reference_value.size != suspect_value.size:
            return None
        first, second = self.reference.load_elements(reference_value), self.suspect.load_elements(suspect_value)
        if first is None or second is None:
            return None
        exact_difference = compute_tensor_difference_metrics(first, second, tolerance)
        # Verifying the hashes loads the compiled scan kernel, so it is done only if the norms disagree.
        for accessor, value, norm in (
            (self.reference, reference_value, exact_difference.norms[0]),
            (self.suspect, suspect_value, exact_difference.norms[1]),
        ):
            if value.scan and not value.scan.masked_count and not np.isclose(norm, value.scan.sketch_norm, 1e-5, 0):
                accessor.load_elements(value, verify=True)
        return exact_difference

    def measure_local_errors(
        self, accessor: RankAccessor, node: OperatorNode, epsilon: float, substitute: OperatorNode | None = None
    ) -> list[LocalError | None]:
        """Return the error of each output of `node` against a rerun, of itself or of `substitute`, on its recorded
        inputs.
        """
        if substitute and substitute.signature.type.rstrip("_") == node.signature.type.rstrip("_"):
            substitute = None  # Equivalent arguments may still differ with the type, as `finfo(dtype).min` does.
        signature = (substitute or node).signature
        if not accessor.has_tensors or not self.reruns.can_rerun(signature.type):
            return []
        arrays_by_slot = dict(zip(signature.data_input_slots, map(accessor.load_elements, node.inputs), strict=False))
        inputs = [
            arrays_by_slot.get(slot)
            if slot in signature.data_input_slots
            else make_placeholder_array(value.shape, value.dtype)
            for slot, value in enumerate((substitute or node).all_inputs)
        ]
        outputs = [accessor.load_elements(value) for value in node.outputs]
        if any(item is None for item in inputs):
            return []
        canonical = signature.canonical_form
        errors = self.reruns.compute_output_errors_by_rerun(
            canonical.type, signature.overload, canonical.arguments, inputs, outputs, epsilon
        )
        if any(item and item.error_ratio > 1 for item in errors):
            for value in (*node.inputs, *node.outputs):
                # Corrupted tensor data must not be reported as a faulty kernel.
                accessor.load_elements(value, verify=True)
        return errors
