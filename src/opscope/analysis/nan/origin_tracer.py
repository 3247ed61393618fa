"""Trace a non-finite value backward through the dataflow to its origin."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

from opscope.analysis.nan.propagation_rules import (
    INFINITIES,
    NonFiniteKind,
    NonFiniteSource,
    count_nan_inf_or_zero_elements,
    has_new_infinities,
    iter_inputs_that_can_yield_zero,
    list_inf_inputs_that_can_yield_nan,
    list_inputs_singular_at_zero,
    list_inputs_that_can_yield_inf,
)
from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run
from opscope.store.tensor_loader import compute_byte_span

OriginKind = Literal["computed", "hidden", "given", "deliberate", "uninitialised"]
_TraceQuery = tuple[int, NonFiniteKind, tuple[int, int] | None]
"""A value id, the kind of element to trace, and the byte range of the storage to which the search is limited."""
_TraceGenerator = Generator[_TraceQuery, "PropagationPath | None", "PropagationPath | None"]

_ORIGIN_KINDS_BY_PRIORITY: tuple[OriginKind, ...] = ("computed", "hidden", "given", "deliberate", "uninitialised")
_MASK_PRODUCERS = ("masked_fill", "where", "full", "full_like", "new_full", "scalar_tensor", "fill_diagonal")
_PADDED_OUTPUTS = (("_ctc_loss", 1),)
_OPERATORS_WITH_ADDEND = ("addmm", "baddbmm", "addbmm", "addmv")


@dataclass(frozen=True)
class PropagationPath:
    """A linked list of the tensors through which a NaN or Inf propagated from `origin_tensor` to `tensor`."""

    tensor: Tensor
    non_finite_kind: NonFiniteKind
    previous: "PropagationPath | None"
    origin_tensor: Tensor
    origin_kind: OriginKind
    is_mask: bool = False
    """Whether the value is an Inf that was created to mask elements, and has been used only as a mask."""
    has_arithmetic: bool = False
    """Whether the path includes arithmetic, and not only data movement."""
    is_unconfirmed: bool = False
    """Whether no tensor on the path was scanned."""
    crosses_gap: bool = False
    mask_path: "PropagationPath | None" = None
    """The path of the mask from which the NaN was computed."""

    @property
    def sort_key(self) -> tuple[Any, ...]:
        """A key that is lowest for the path that most likely leads to the true origin."""
        return (
            self.is_unconfirmed,
            self.is_mask,
            _ORIGIN_KINDS_BY_PRIORITY.index(self.origin_kind),
            self.origin_tensor.id,
        )

    def list_entries(self) -> list["PropagationPath"]:
        """Return the entries of the linked list in order, from the origin to this one."""
        entries: list[PropagationPath] = [self]
        while entries[-1].previous:
            entries.append(entries[-1].previous)
        return entries[::-1]


def iter_non_finite_literals(value: Any) -> Iterator[str]:
    """Yield "nan" or "inf" for each non-finite number in the encoded argument `value`."""
    if isinstance(value, dict) and "float" in value:
        yield value["float"].lstrip("-")
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_non_finite_literals(item)


class OriginTracer:
    """Traces the non-finite values of one rank to their origins, and memoizes the paths."""

    def __init__(self, run: Run, rank: int, batch_ids_by_hash: dict[int, int]) -> None:
        """`batch_ids_by_hash` has the value id of each tensor that a DataLoader worker returned."""
        self._run, self._rank, self._batch_ids_by_hash = run, rank, batch_ids_by_hash
        self._path_cache: dict[_TraceQuery, PropagationPath | None] = {}
        self.get_op = lru_cache(1 << 12)(lambda operator_id: run.op(operator_id, rank))

    def trace_nan_or_inf_to_origin(self, tensor: Tensor) -> PropagationPath | None:
        """Return the path of a NaN in `tensor`, else that of an Inf, else None."""
        return self.trace_non_finite_kind_to_origin(tensor, "nan") or _choose_likeliest_path(
            self.trace_non_finite_kind_to_origin(tensor, sign) for sign in INFINITIES
        )

    def trace_non_finite_kind_to_origin(self, tensor: Tensor, non_finite_kind: NonFiniteKind) -> PropagationPath | None:
        """Return the path of the elements of `non_finite_kind` in `tensor`, or None if no scan confirms one."""
        path = self._run_memoized_origin_trace((tensor.id, non_finite_kind, None))
        return None if path is None or path.is_unconfirmed else path

    def _run_memoized_origin_trace(self, query: _TraceQuery) -> PropagationPath | None:
        # Recursion is emulated with generators, since a path can be longer than Python's recursion limit.
        stack: list[tuple[_TraceQuery, _TraceGenerator]] = []
        while True:
            if query in self._path_cache:
                result = self._path_cache[query]
            else:
                self._path_cache[query] = result = None
                stack.append((query, self._trace_value_to_non_finite_origin(*query)))
            while stack:
                try:
                    query = stack[-1][1].send(result)
                    break
                except StopIteration as stop:
                    self._path_cache[stack.pop()[0]] = result = stop.value
            else:
                return result

    def _trace_value_to_non_finite_origin(
        self, value_id: int, non_finite_kind: NonFiniteKind, byte_range: tuple[int, int] | None
    ) -> _TraceGenerator:
        tensor = self._run.find_tensor(value_id, self._rank)
        if tensor is None or count_nan_inf_or_zero_elements(tensor, non_finite_kind) == 0:
            return None
        start, end = tensor.offset, tensor.offset + compute_byte_span(tensor)
        if byte_range:
            start, end = max(start, byte_range[0]), min(end, byte_range[1])
            if start >= end:
                return None
        batch_value_id = self._batch_ids_by_hash.get(tensor.stats.hash or 0) if tensor.stats else None
        if batch_value_id is not None and batch_value_id > value_id and _is_externally_created(tensor, self.get_op):
            path = yield batch_value_id, non_finite_kind, None
            path = path and replace(path, tensor=tensor, previous=path)
        elif tensor.origin == "output":
            path = yield from self._trace_nan_through_producer(tensor, non_finite_kind)
        else:
            path = yield from self._trace_nan_through_storage_sources(tensor, non_finite_kind, (start, end))
        return path and replace(path, is_unconfirmed=path.is_unconfirmed and tensor.stats is None)

    def _trace_nan_through_storage_sources(
        self, tensor: Tensor, non_finite_kind: NonFiniteKind, byte_range: tuple[int, int]
    ) -> _TraceGenerator:
        candidates = []
        for source_id in tensor.sources:
            candidates.append((yield source_id, non_finite_kind, byte_range))
        best_path = _choose_likeliest_path(candidates)
        if tensor.origin == "unrecorded" and best_path and not _have_same_hash(tensor, best_path.tensor):
            best_path = (
                None
                if best_path.is_unconfirmed or best_path.origin_kind != "computed"
                else replace(best_path, crosses_gap=True)
            )
        if best_path:
            return replace(best_path, tensor=tensor, previous=best_path)
        if non_finite_kind == "zero" or (tensor.origin in ("view", "assembled") and tensor.stats is None):
            return None
        return _create_path_starting_at_origin(
            tensor, non_finite_kind, "hidden" if tensor.origin in ("unrecorded", "carried") else "given"
        )

    def _trace_nan_through_producer(self, tensor: Tensor, non_finite_kind: NonFiniteKind) -> _TraceGenerator:
        assert tensor.op is not None
        op = self.get_op(tensor.op)
        output_slot = tensor.slot or 0
        if non_finite_kind == "zero":
            path = yield from self._trace_nan_to_likeliest_input(
                op, tensor, iter_inputs_that_can_yield_zero(op, output_slot), non_finite_kind
            )
            # A mask is meant to produce zeros, so an operator that is undefined at zero is itself the origin.
            is_computed = path and path.origin_kind in ("computed", "hidden") and not path.is_mask
            return path if path and is_computed and not _is_log_of_boolean_mask(path.origin_tensor) else None
        nan_sources: list[NonFiniteSource] = [(slot, "nan") for slot in op.get_dependency_slots(output_slot)]
        sources = (
            nan_sources
            if non_finite_kind == "nan"
            else list_inputs_that_can_yield_inf(op, output_slot, non_finite_kind)
        )
        inherited_path = yield from self._trace_nan_to_likeliest_input(op, tensor, sources, non_finite_kind)
        if inherited_path and not (inherited_path.is_mask and _has_inf_not_from_mask(op, tensor, inherited_path)):
            return inherited_path
        pole_sources: list[NonFiniteSource] = [(slot, "zero") for slot in list_inputs_singular_at_zero(op, output_slot)]
        if pole_path := (yield from self._trace_nan_to_likeliest_input(op, tensor, pole_sources, non_finite_kind)):
            return pole_path
        if non_finite_kind == "nan" and (
            inf_path := (
                yield from self._trace_nan_to_likeliest_input(
                    op, tensor, list_inf_inputs_that_can_yield_nan(op, output_slot), non_finite_kind
                )
            )
        ):
            return (
                replace(
                    _create_path_starting_at_origin(tensor, non_finite_kind, "computed"), mask_path=inf_path.previous
                )
                if inf_path.is_mask
                else inf_path
            )
        if op.kind in ("allocate", "load", "view"):
            return _create_path_starting_at_origin(
                tensor, non_finite_kind, "uninitialised" if op.kind == "allocate" else "given"
            )
        if tensor.stats is None:
            return None
        if (op.canonical_name, tensor.slot) in _PADDED_OUTPUTS:
            return _create_path_starting_at_origin(tensor, non_finite_kind, "uninitialised")
        if ("nan" if non_finite_kind == "nan" else "inf") in iter_non_finite_literals(op.arguments):
            is_mask = non_finite_kind != "nan" and (not tensor.stats.pos_inf or op.canonical_name in _MASK_PRODUCERS)
            path = replace(_create_path_starting_at_origin(tensor, non_finite_kind, "deliberate"), is_mask=is_mask)
            return replace(path, has_arithmetic=op.kind == "compute" and not is_mask)
        # A mask may be computed too, as the logarithm of ones and zeros, while a model is being built.
        is_mask = (
            non_finite_kind != "nan"
            and op.phase == "setup"
            and self._has_module_operators
            and _is_additive_mask(tensor)
        )
        return replace(_create_path_starting_at_origin(tensor, non_finite_kind, "computed"), is_mask=is_mask)

    @cached_property
    def _has_module_operators(self) -> bool:
        return any(
            ops["module"].null_count < len(ops) for ops in self._run.iter_table_chunks("ops", ["module"], self._rank)
        )

    def _trace_nan_to_likeliest_input(
        self, op: Op, tensor: Tensor, sources: Iterable[NonFiniteSource], non_finite_kind: NonFiniteKind
    ) -> _TraceGenerator:
        """Return the most likely path by which one of `sources` produced `non_finite_kind` in `tensor`."""
        candidates = []
        for slot, input_kind in sources:
            path = yield op.input_ids[slot], input_kind, None
            if path and (op.kind == "move" or not path.is_unconfirmed):
                # Masks are not inputs of matrix products or normalizations, so an Inf in such an input is invalid data.
                mixes_elements = op.kind == "mix" and not (slot == 0 and op.canonical_name in _OPERATORS_WITH_ADDEND)
                candidates.append(
                    replace(
                        path,
                        tensor=tensor,
                        non_finite_kind=non_finite_kind,
                        previous=path,
                        is_mask=path.is_mask and not mixes_elements,
                        has_arithmetic=path.has_arithmetic or op.kind != "move",
                    )
                )
        if op.kind == "move":
            # `where` selects some inputs and drops others. An equal count of non-finite elements identifies the
            # selected one.
            selected_paths = [
                candidate
                for candidate in candidates
                if candidate.previous
                and count_nan_inf_or_zero_elements(candidate.previous.tensor, non_finite_kind)
                == count_nan_inf_or_zero_elements(tensor, non_finite_kind)
            ]
            candidates = selected_paths if op.canonical_name == "where" and selected_paths else candidates
        return _choose_likeliest_path(candidates)


def _choose_likeliest_path(paths: Iterable[PropagationPath | None]) -> PropagationPath | None:
    return min(filter(None, paths), key=lambda path: path.sort_key, default=None)


def _has_inf_not_from_mask(op: Op, output: Tensor, mask_path: PropagationPath) -> bool:
    """Return whether `op` produced new infinities, although a mask among its inputs could produce the same sign."""
    if op.kind == "opaque":
        return mask_path.previous is not None and mask_path.previous.non_finite_kind != mask_path.non_finite_kind
    return has_new_infinities(op, output, mask_path.non_finite_kind)


def _is_externally_created(tensor: Tensor, get_op: Callable[[int], Op]) -> bool:
    return tensor.origin == "external" or (
        tensor.origin == "output" and get_op(tensor.op or 0).kind in ("view", "load")
    )


def _have_same_hash(first: Tensor, second: Tensor) -> bool:
    return first.stats is not None and second.stats is not None and first.stats.hash == second.stats.hash


def _is_additive_mask(tensor: Tensor) -> bool:
    return tensor.stats is not None and (tensor.stats.zeros or 0) + tensor.stats.neg_inf == tensor.size


def _is_log_of_boolean_mask(tensor: Tensor) -> bool:
    """Return whether `tensor` looks like the logarithm of a boolean mask."""
    return _is_additive_mask(tensor) and bool(count_nan_inf_or_zero_elements(tensor, "zero"))


def _create_path_starting_at_origin(
    tensor: Tensor, non_finite_kind: NonFiniteKind, origin_kind: OriginKind
) -> PropagationPath:
    is_mask = non_finite_kind != "nan" and origin_kind != "computed" and _is_additive_mask(tensor)
    return PropagationPath(
        tensor, non_finite_kind, None, tensor, origin_kind, is_mask, is_unconfirmed=tensor.stats is None
    )
