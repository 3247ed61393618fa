"""Determine which non-finite values are harmful. Those in masks, unused branches and skipped steps are not."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opscope.analysis.nan.absorbed_overflows import AbsorbedOverflowSearch
from opscope.analysis.nan.nan_cast_result_usage_check import are_integers_discarded
from opscope.analysis.nan.normalization_overflows import find_normalization_overflow
from opscope.analysis.nan.origin_tracer import OriginTracer, PropagationPath
from opscope.operators.canonical_names import BACKWARD_SEED_TYPE, get_canonical_name
from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run
from opscope.store.schema import MAX_CONSECUTIVE_SKIPPED_STEPS, WEIGHT_ROLES

_MAX_CHECK_OPERATOR_DISTANCE = 8
_MAX_CANDIDATES_PER_STEP = 500
_RANKING_OPERATORS = ("max", "min", "topk", "sort")
_CAST_OPERATORS = ("_to_copy", "to")


@dataclass(frozen=True)
class HarmfulEffect:
    """A harmful effect of a NaN or Inf: its role, its location, and the propagation path from its origin."""

    role: str
    """parameter, buffer, state, read, raised, checked, chosen, loss, output, alive, unfollowed, skipped or absorbed."""
    name: str | None
    step: int
    file: str | None
    line: int | None
    propagation_path: PropagationPath


class HarmDetector:
    """Finds the first harmful effect of a NaN or Inf on one rank."""

    def __init__(self, run: Run, rank: int) -> None:
        self._run, self._rank = run, rank
        self.non_finite_scan_ids = pa.array(run.find_non_finite_scan_ids(rank))

    def _select_rows_by_column_values(
        self, table_name: str, column: str, accepted_values: pa.Array, columns: list[str] | None = None
    ) -> pa.Table:
        chunks = self._run.iter_table_chunks(table_name, columns, self._rank)
        return pa.concat_tables(chunk.filter(pc.is_in(chunk[column], accepted_values)) for chunk in chunks)

    @cached_property
    def non_finite_values(self) -> pa.Table:
        return self._select_rows_by_column_values(
            "values", "scan", self.non_finite_scan_ids, ["id", "scan", "step", "op", "sources"]
        )

    @cached_property
    def _non_finite_annotations(self) -> pa.Table:
        return self._select_rows_by_column_values("marks", "value", self.non_finite_values["id"].combine_chunks())

    @cached_property
    def tracer(self) -> OriginTracer:
        batches = (self._get_tensor(annotation["value"]) for annotation in self._iter_non_finite_marks_by_role("batch"))
        return OriginTracer(
            self._run,
            self._rank,
            {tensor.stats.hash: tensor.id for tensor in batches if tensor.stats and tensor.stats.hash},
        )

    @cached_property
    def _step_end_reasons(self) -> dict[int, str]:
        steps = self._run.read_table("steps", ["step", "ended_by"], self._rank)
        return dict(zip(*(column.to_pylist() for column in steps.columns), strict=True))

    @cached_property
    def _non_finite_operator_inputs(self) -> pa.Table:
        """A row for each operator input that is non-finite, or is a view of a non-finite tensor."""
        non_finite_ids, uses = self.non_finite_values["id"].combine_chunks(), []
        for ops in self._run.iter_table_chunks("ops", ["id", "kind", "type", "inputs"], self._rank):
            inputs = pc.list_flatten(ops["inputs"])
            is_non_finite = pc.is_in(inputs, non_finite_ids)
            consumers = ops.drop_columns("inputs").take(pc.list_parent_indices(ops["inputs"]).filter(is_non_finite))
            uses.append(consumers.append_column("value", inputs.filter(is_non_finite)))
        return pa.concat_tables(uses)

    @cached_property
    def _consumers_by_value(self) -> dict[int, list[tuple[int, str]]]:
        consumers = defaultdict(list)
        for operator_id, kind, value_id in zip(
            *(self._non_finite_operator_inputs[name].to_pylist() for name in ("id", "kind", "value")), strict=True
        ):
            consumers[value_id].append((operator_id, kind))
        return consumers

    def _get_tensor(self, value_id: int) -> Tensor:
        return self._run.tensor(value_id, self._rank)

    def _iter_non_finite_marks_by_role(self, *roles: str) -> Iterator[dict[str, Any]]:
        for batch in self._non_finite_annotations.filter(
            pc.is_in(self._non_finite_annotations["role"], pa.array(roles))
        ).to_batches(256):
            yield from batch.to_pylist()

    def find_first_consumer(self, tensor: Tensor) -> Op | None:
        uses = self._consumers_by_value.get(tensor.id)
        return self.tracer.get_op(uses[0][0]) if uses else None

    def is_never_consumed(self, tensor: Tensor) -> bool:
        """Return whether recorded operators at most tested `tensor` and its views, or used their metadata."""
        pending_ids = [tensor.id]
        while pending_ids:
            for operator_id, kind in self._consumers_by_value.get(pending_ids.pop(), ()):
                if kind == "view":
                    views = self.tracer.get_op(operator_id).outputs
                    if any(view.stats and view.scan != tensor.scan for view in views):
                        return False
                    pending_ids += [view.id for view in views]
                elif kind not in ("test", "fill", "allocate"):
                    return False
        return True

    def find_first_harmful_nan_effect(self) -> HarmfulEffect | None:
        """Return the harm to report. A wrong finite result counts if it precedes the origin of any other harm."""
        harm = None
        if len(self.non_finite_scan_ids):
            harm = self._find_harmful_non_finite_result()
            harm = self._find_absorbed_overflow(harm.propagation_path.origin_tensor.id if harm else None) or harm
        op = find_normalization_overflow(self._run, self._rank)
        if op and (harm is None or op.output_ids[0] < harm.propagation_path.origin_tensor.id):
            path = PropagationPath(op.outputs[0], "pos_inf", None, op.outputs[0], "computed")
            return HarmfulEffect("absorbed", op.type, op.step, op.file, op.line, path)
        return harm

    def _find_absorbed_overflow(self, end_id: int | None) -> HarmfulEffect | None:
        search = AbsorbedOverflowSearch(self._run, self._rank, self.tracer, self.non_finite_values)
        for path, decision_op in search.find_results_corrupted_by_overflow(end_id):
            if not self._is_loss_scaling_overflow(path):
                producers = [
                    self.tracer.get_op(entry.tensor.op) for entry in path.list_entries() if entry.tensor.op is not None
                ]
                op = decision_op or next(op for op in reversed(producers) if op.kind != "view")
                return HarmfulEffect("absorbed", op.type, op.step, op.file, op.line, path)
        return None

    def _find_harmful_non_finite_result(self) -> HarmfulEffect | None:
        searches = (
            *(
                self._iter_weight_read_and_raise_harms(),
                self._iter_finiteness_check_harms(),
                self._iter_integer_conversion_harms(),
            ),
            *(
                self._iter_non_finite_loss_harms(),
                self._iter_unconsumed_result_harms(),
                self._iter_skipped_step_harms(),
            ),
        )
        for search in searches:
            harms = filter(self._is_harmful, search)
            if first_harm := next(harms, None):
                # One step often has several origins, as when log(0) makes both the loss and its own derivative
                # non-finite.
                same_step_harms = itertools.takewhile(lambda harm: harm.step == first_harm.step, harms)
                candidates = [
                    first_harm,
                    *itertools.islice(same_step_harms, _MAX_CANDIDATES_PER_STEP),
                    *filter(self._is_harmful, self._iter_non_finite_loss_harms(first_harm.step)),
                ]
                return min(candidates, key=lambda harm: harm.propagation_path.sort_key)
        return None

    def _iter_non_finite_loss_harms(self, step: int | None = None) -> Iterator[HarmfulEffect]:
        """Yield each non-finite loss, even if its gradients are finite, as those of a mean over no labels are."""
        uses = self._non_finite_operator_inputs.filter(
            pc.equal(self._non_finite_operator_inputs["type"], BACKWARD_SEED_TYPE)
        )
        if step is not None:
            step_value_ids = (
                self.non_finite_values["id"].filter(pc.equal(self.non_finite_values["step"], step)).combine_chunks()
            )
            uses = uses.filter(pc.is_in(uses["value"], step_value_ids))
        for use in uses.to_pylist():
            loss = self._get_tensor(use["value"])
            # Autograd passes `memory_format` when it creates the initial gradient. User calls of `ones_like` rarely do.
            is_loss = loss.size == 1 and self.tracer.get_op(use["id"]).arguments.get("memory_format")
            if is_loss and self._step_end_reasons.get(loss.step) != "skipped":
                yield from self._iter_harms_of_operator_input("loss", use)

    def _iter_harms_of_marked_tensors(self, *roles: str) -> Iterator[HarmfulEffect]:
        for annotation in self._iter_non_finite_marks_by_role(*roles):
            if path := self.tracer.trace_nan_or_inf_to_origin(self._get_tensor(annotation["value"])):
                yield HarmfulEffect(
                    annotation["role"],
                    annotation["name"],
                    annotation["step"],
                    annotation["file"],
                    annotation["line"],
                    path,
                )

    def _iter_weight_read_and_raise_harms(self) -> Iterator[HarmfulEffect]:
        """Yield the non-finite values that reached a weight, a read by the program, or an operator that raised."""
        return self._iter_harms_of_marked_tensors(*WEIGHT_ROLES, "read", "raised")

    def _iter_harms_of_operator_input(self, role: str, use: dict[str, Any]) -> Iterator[HarmfulEffect]:
        op = self.tracer.get_op(use["id"])
        if path := self.tracer.trace_nan_or_inf_to_origin(self._get_tensor(use["value"])):
            yield HarmfulEffect(role, op.type, op.step, op.file, op.line, path)

    def _iter_finiteness_check_harms(self) -> Iterator[HarmfulEffect]:
        """Yield the values that the program tested, as in `if torch.isnan(loss)`, if they are scalars or it then
        stopped.
        """
        test_uses = self._non_finite_operator_inputs.filter(
            pc.equal(self._non_finite_operator_inputs["kind"], "test")
        ).to_pylist()
        if not test_uses:
            return
        ops = self._run.read_table("ops", ["id", "kind"], self._rank)
        read_ids = ops["id"].filter(pc.equal(ops["kind"], "read")).to_numpy()
        last_operator_id = ops["id"].to_numpy()[-1]
        for use in test_uses:
            next_read_ids = read_ids[read_ids.searchsorted(use["id"]) :][:1]
            if not len(next_read_ids) or next_read_ids[0] - use["id"] > _MAX_CHECK_OPERATOR_DISTANCE:
                continue
            tensor = self._get_tensor(use["value"])
            has_stopped = (
                self._run.metadata.get("failed") or last_operator_id - next_read_ids[0] <= _MAX_CHECK_OPERATOR_DISTANCE
            )
            if (has_stopped and tensor.step >= max(self._step_end_reasons, default=0)) or tensor.size == 1:
                for harm in self._iter_harms_of_operator_input("checked", use):
                    if self.is_never_consumed(tensor) and (
                        has_stopped or not self._crosses_backward_pass(harm.propagation_path)
                    ):
                        yield harm

    def _iter_integer_conversion_harms(self) -> Iterator[HarmfulEffect]:
        """Yield the non-finite values that were converted to indices or integers, which are finite but meaningless."""
        types = pa.array([f"aten.{canonical_name}" for canonical_name in (*_RANKING_OPERATORS, *_CAST_OPERATORS)])
        is_candidate = pc.or_(
            pc.equal(self._non_finite_operator_inputs["kind"], "choose"),
            pc.is_in(self._non_finite_operator_inputs["type"], types),
        )
        for use in self._non_finite_operator_inputs.filter(is_candidate).to_pylist():
            stats = self._get_tensor(use["value"]).stats
            is_cast = get_canonical_name(use["type"]) in _CAST_OPERATORS
            if not (stats and (stats.nan or (stats.inf and is_cast))):
                continue
            op = self.tracer.get_op(use["id"])
            if _produces_integers(op) and not (is_cast and are_integers_discarded(self._run, op)):
                yield from self._iter_harms_of_operator_input("chosen", use)

    def _iter_unconsumed_result_harms(self) -> Iterator[HarmfulEffect]:
        for harm in self._iter_harms_of_marked_tensors("output", "alive", "unfollowed"):
            tensor = harm.propagation_path.tensor
            if (not tensor.slot or tensor.role) and self.is_never_consumed(tensor):
                yield harm

    def _iter_skipped_step_harms(self) -> Iterator[HarmfulEffect]:
        """Yield the non-finite gradients of the last step if a GradScaler skipped the maximum number of steps in a
        row.
        """
        last_step_ends = list(self._step_end_reasons.items())[-MAX_CONSECUTIVE_SKIPPED_STEPS:]
        if len(last_step_ends) == MAX_CONSECUTIVE_SKIPPED_STEPS and all(
            ended_by == "skipped" for _, ended_by in last_step_ends
        ):
            for harm in self._iter_harms_of_marked_tensors("gradient"):
                if harm.step == last_step_ends[-1][0]:
                    yield HarmfulEffect("skipped", harm.name, harm.step, None, None, harm.propagation_path)

    def _crosses_backward_pass(self, path: PropagationPath) -> bool:
        return any(
            entry.tensor.op is not None and self.tracer.get_op(entry.tensor.op).phase == "backward"
            for entry in path.list_entries()
        )

    def _is_harmful(self, harm: HarmfulEffect) -> bool:
        path = harm.propagation_path
        if harm.role not in (*WEIGHT_ROLES, "skipped") and self._is_loss_scaling_overflow(path):
            return False
        if path.non_finite_kind != "nan" and self._is_intentional_inf_sentinel(harm):
            return False
        if path.is_mask:
            is_loss = harm.role in ("read", "loss", "output", "alive") and path.tensor.size == 1
            return path.has_arithmetic and (is_loss or harm.role in ("parameter", "state"))
        if path.origin_kind in ("computed", "hidden"):
            return True
        if path.non_finite_kind == "nan" and harm.role in ("parameter", "output", "raised", "chosen", "unfollowed"):
            return path.has_arithmetic or path.origin_kind != "uninitialised" or harm.role != "parameter"
        return path.has_arithmetic

    def _is_intentional_inf_sentinel(self, harm: HarmfulEffect) -> bool:
        """Return whether the program keeps the Inf on purpose, as an initial best loss or the log of a fixed
        probability.
        """
        path = harm.propagation_path
        if path.origin_kind in ("given", "deliberate"):
            return harm.role == "checked" or (
                harm.role != "loss" and all(entry.tensor.size == 1 for entry in path.list_entries())
            )
        origin_tensor = path.origin_tensor
        is_from_setup = origin_tensor.op is not None and self.tracer.get_op(origin_tensor.op).phase == "setup"
        return (
            harm.role == "buffer"
            and is_from_setup
            and not path.has_arithmetic
            and not (origin_tensor.stats and origin_tensor.stats.pos_inf)
        )

    def _is_loss_scaling_overflow(self, path: PropagationPath) -> bool:
        """Return whether `path` is a gradient overflow under a GradScaler. Logging its gradient norm is harmless."""
        return self._step_end_reasons.get(path.origin_tensor.step) in (
            "scaled",
            "skipped",
        ) and self._crosses_backward_pass(path)


def _produces_integers(op: Op) -> bool:
    return op.kind == "choose" or any(tensor.dtype.startswith(("int", "uint")) for tensor in op.outputs)
