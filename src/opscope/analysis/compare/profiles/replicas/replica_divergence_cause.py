"""Determine why a replicated weight diverged between ranks, and which rank is faulty."""

from collections import Counter
from dataclasses import replace

from opscope.analysis.collective_operator_listing import iter_collectives
from opscope.analysis.compare.attribution.culprits import Culprit
from opscope.analysis.compare.graph.operator_signature import find_differing_arguments, get_operator_signature
from opscope.analysis.compare.graph.value_distance import UNRELATED_ERROR
from opscope.analysis.compare.messages.finding_descriptions import format_argument_changes, format_relative_error
from opscope.analysis.compare.profiles.replicas.replica_hash_index import ReplicaValue
from opscope.analysis.compare.tensor_distance import load_value_scan
from opscope.analysis.placeholder_operator import make_placeholder_op
from opscope.numerics.sketch_distance_estimation import estimate_distance_from_sketches, have_different_masked_elements
from opscope.numerics.tensor_difference import MIN_NONZERO_ERROR
from opscope.operators.canonical_names import is_collective
from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run
from opscope.text.plurals_and_suggestions import pluralize_noun

_MAX_COLLECTIVE_PATH_LENGTH = 24
_MAX_BACKTRACK_DEPTH = 20_000
_MAX_LISTED_RANKS = 8


def estimate_sketch_distance(run: Run, reference_tensor: Tensor, suspect_tensor: Tensor) -> float:
    """Return the relative L2 distance from sketches, or `UNRELATED_ERROR` if they are not comparable."""
    reference, suspect = load_value_scan(run, reference_tensor), load_value_scan(run, suspect_tensor)
    if (
        not (reference and suspect)
        or reference_tensor.size != suspect_tensor.size
        or have_different_masked_elements(reference, suspect)
    ):
        return UNRELATED_ERROR
    return (
        0.0
        if reference.hash == suspect.hash
        else max(estimate_distance_from_sketches(reference, suspect).error, MIN_NONZERO_ERROR)
    )


def is_model_parallel(run: Run, step: int) -> bool:
    """Whether the forward pass has collectives. The ranks then compute some equal gradients without synchronizing
    them.
    """
    model_collectives = (
        op for op in iter_collectives(run, run.ranks[0], step) if op.module is not None and op.phase == "forward"
    )
    return any("broadcast" not in op.canonical_name for op in model_collectives)


def _resolve_base_tensor(run: Run, tensor: Tensor) -> Tensor:
    while tensor.origin != "output" and tensor.sources and (source := run.find_tensor(tensor.sources[-1], tensor.rank)):
        tensor = source
    return tensor


def _find_producer(run: Run, tensor: Tensor) -> Op | None:
    base_tensor = _resolve_base_tensor(run, tensor)
    return None if base_tensor.op is None else run.find_op(base_tensor.op, base_tensor.rank)


def list_operators_since_collective(run: Run, gradient: Tensor) -> list[Op] | None:
    """Return the operators that copied or scaled `gradient` since a collective, last first, or None if no collective
    produced it.
    """
    path: list[Op] = []
    while (
        (op := _find_producer(run, gradient)) and op.step == gradient.step and len(path) < _MAX_COLLECTIVE_PATH_LENGTH
    ):
        if is_collective(op.type):
            return path
        # A backward function computes a gradient. Only the hooks after it, and the program, pass one on.
        sources = [op.inputs[slot] for slot in op.get_dependency_slots(_resolve_base_tensor(run, gradient).slot or 0)]
        if (op.phase == "backward" and op.name not in (None, "AccumulateGrad")) or not sources:
            return None
        if op.phase == "backward" and op.canonical_name == "add":  # A local gradient was added to an older one.
            return None
        path.append(op)
        gradient = max(sources, key=lambda item: item.size)
    return None


def _find_outlier_ranks(replicas: dict[int, ReplicaValue]) -> list[int]:
    """Return the ranks outside the largest group with equal hashes. In a tie, the lowest rank's group counts as
    correct.
    """
    majority_hash = Counter(item.hash for item in replicas.values()).most_common(1)[0][0]
    return [rank for rank, item in replicas.items() if item.hash != majority_hash]


def format_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MAX_LISTED_RANKS:,} more" * (len(ranks) > _MAX_LISTED_RANKS)
    return f"{pluralize_noun(len(ranks), 'rank')} {', '.join(map(str, ranks[:_MAX_LISTED_RANKS]))}{more}"


def _find_divergence_origin(run: Run, reference_tensor: Tensor, suspect_tensor: Tensor) -> tuple[Op | None, Op | None]:
    """Trace both tensors backward together, to the operators that have equal inputs or different types."""
    for _ in range(_MAX_BACKTRACK_DEPTH):
        other, op = _find_producer(run, reference_tensor), _find_producer(run, suspect_tensor)
        if not (other and op) or other.type != op.type or is_collective(op.type):
            break
        slots = [
            slot
            for slot in op.get_dependency_slots(_resolve_base_tensor(run, suspect_tensor).slot or 0)
            if slot < len(other.input_ids)
        ]
        pairs = ((other.inputs[slot], op.inputs[slot]) for slot in slots)
        differing_pair = next(
            (pair for pair in pairs if pair[0].stats and pair[1].stats and estimate_sketch_distance(run, *pair)), None
        )
        if differing_pair is None or _resolve_base_tensor(run, differing_pair[1]).step != op.step:
            break
        reference_tensor, suspect_tensor = differing_pair
    return other, op


class ReplicaDivergence:
    """`weights` and `gradients` give each rank's value at the first version of the weight that differs."""

    def __init__(self, run: Run, weights: dict[int, ReplicaValue], gradients: dict[int, ReplicaValue]) -> None:
        self._run = run
        self._gradients_differ = bool(gradients) and bool(_find_outlier_ranks(gradients))
        replicas = gradients if self._gradients_differ else weights
        self._outlier_ranks = _find_outlier_ranks(replicas)
        majority_rank = next(rank for rank in replicas if rank not in self._outlier_ranks)
        self._collective_paths: dict[int, list[Op] | None] = {}
        if self._gradients_differ:
            ranks = [majority_rank, *self._outlier_ranks[:_MAX_LISTED_RANKS]]
            self._collective_paths = {
                rank: list_operators_since_collective(run, run.tensor(replicas[rank].value_id, rank)) for rank in ranks
            }
            # Where no rank has a majority, a gradient that did not come straight from a collective is the wrong one.
            if len(self._outlier_ranks) == len(replicas) - 1:
                majority_rank = min(
                    ranks,
                    key=lambda rank: (self._collective_paths[rank] is None, len(self._collective_paths[rank] or ())),
                )
                self._outlier_ranks = [rank for rank in replicas if rank != majority_rank]
        self.reference_tensor, self.suspect_tensor = (
            run.tensor(replicas[rank].value_id, rank) for rank in (majority_rank, self._outlier_ranks[0])
        )
        self._weight = run.tensor(
            weights.get(self._outlier_ranks[0], replicas[self._outlier_ranks[0]]).value_id, self._outlier_ranks[0]
        )
        self.error = estimate_sketch_distance(run, self.reference_tensor, self.suspect_tensor)

    def _is_model_parallel_divergence(self, other: Op | None, op: Op | None) -> bool:
        """Whether the ranks diverge inside a model-parallel module, for a gradient that needs no synchronization."""
        if self._collective_paths[self.reference_tensor.rank] is not None or not (
            other and op and op.module is not None
        ):
            return False
        operators_differ = op.type != other.type or bool(
            find_differing_arguments(get_operator_signature(other), get_operator_signature(op), 1, 0.0)
        )
        return operators_differ and op.kind != "view" and is_model_parallel(self._run, op.step)

    def build_culprit(self, is_initial_version: bool) -> Culprit:
        suspect_tensor, reference_tensor, name = self.suspect_tensor, self.reference_tensor, self._weight.name
        is_measured = self.error != UNRELATED_ERROR
        error_clause = f" by {format_relative_error(self.error)}" if is_measured else ""
        difference_text = (
            f"differs{error_clause} on {format_ranks(self._outlier_ranks)} from that on rank {reference_tensor.rank}"
        )
        weight = replace(
            make_placeholder_op(self._weight, _find_producer(self._run, suspect_tensor)), step=suspect_tensor.step
        )
        culprit = Culprit(
            weight,
            "weight",
            "",
            False,
            None,
            suspect_tensor,
            reference_tensor,
            self.error,
            None,
            None,
            (suspect_tensor.step, suspect_tensor.op or 0),
            is_measured=is_measured,
        )
        if is_initial_version:
            return replace(
                culprit,
                reason=f"The parameter {name} {difference_text} from the start. The ranks were not given the same "
                f"weights.",
            )
        other, op = _find_divergence_origin(self._run, reference_tensor, suspect_tensor)
        if (
            self._gradients_differ
            and self._collective_paths[suspect_tensor.rank] is None
            and not self._is_model_parallel_divergence(other, op)
        ):
            where = "on any rank" if self._collective_paths[reference_tensor.rank] is None else "there"
            return replace(
                culprit,
                cause="sync",
                reason=f"A missed gradient sync: the gradient of {name} {difference_text}. It came from no "
                f"collective {where}.",
            )
        subject = f"The {'gradient of' if self._gradients_differ else 'parameter'} {name} then {difference_text}."
        if op is None or other is None:
            return replace(
                culprit,
                reason=f"The parameter {name} {difference_text}. No operator wrote it: it was loaded, or modified "
                f"by an unrecorded write.",
            )
        culprit = replace(culprit, op=op, counterpart=other, position=(op.step, op.id or 0))
        if op.type != other.type:
            return replace(
                culprit,
                cause="different",
                reason=f"Rank {op.rank} runs {op.type} where rank {other.rank} runs {other.type}. {subject}",
            )
        if arguments := find_differing_arguments(get_operator_signature(other), get_operator_signature(op), 1, 0.0):
            changes = format_argument_changes(arguments, f"on rank {other.rank}")
            return replace(
                culprit, cause="argument", arguments=arguments, reason=f"A different argument: {changes}. {subject}"
            )
        cause = "sync" if is_collective(op.type) else "kernel"
        return replace(
            culprit, cause=cause, reason=f"The same operator gives a different result on rank {op.rank}. {subject}"
        )
