"""Select and order the operators and weights that one rank exports. Tables are read in bulk, and elements lazily."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from opscope.formats.exporter.export_options import ExportOptions
from opscope.formats.exporter.operator_aliases import AliasGenerator, LiveAliasFilter, OperatorAlias, make_weight_alias
from opscope.formats.exporter.weight_values_per_step import find_weight_value_ids_per_step
from opscope.formats.mindspore.dump_names import PARAMETER_TYPE
from opscope.recording.operator_selection import OperatorSelection
from opscope.store.row_index import iter_rows
from opscope.store.run_reader import Run
from opscope.store.schema import GraphNodeRow
from opscope.store.tensor_note_codes import TensorNoteCode
from opscope.watchpoints.rule_keywords_and_types import RAISES

_OPERATOR_BATCH_SIZE = 2048
_OPERATOR_LOCATION_COLUMNS = ["id", "step", "type", "model", "module", "phase", *GraphNodeRow._fields]
_TENSORS_SQL = 'select * exclude (sources, strides, storage, "offset") from tensors where rank = {} order by id'


class ExportSlot(NamedTuple):
    """One input or output tensor of an exported operator. `side` is "input" or "output"."""

    side: str
    slot_index: int
    tensor: dict[str, Any]
    """A row of the table `tensors`."""


@dataclass(slots=True)
class ExportEntry:
    """One operator or weight to export."""

    step: int
    alias: OperatorAlias
    slots: list[ExportSlot]
    op: dict[str, Any] | None = None
    """A row of the table `ops`, or None for a weight, which has a single output slot."""

    def format_tensor_slot_description(self, slot: ExportSlot) -> str:
        operator_slot = (
            f"{slot.side} {slot.slot_index} of operator {self.op['id']} ({self.op['type']})" if self.op else None
        )
        return f"{operator_slot or self.alias.full_name} in step {self.step}"


class RankExport:
    """An iterable of the entries to export from one rank, in execution order, with the weights after each step."""

    def __init__(
        self,
        run: Run,
        rank: int,
        export_options: ExportOptions,
        selection: OperatorSelection,
        live_filter: LiveAliasFilter | None,
    ) -> None:
        self.rank, self._run, self._export_options, self._selection, self._live_filter = (
            rank,
            run,
            export_options,
            selection,
            live_filter,
        )
        self._ops = (
            run.read_table("ops", rank=rank).sort_by([("step", "ascending"), ("id", "ascending")]).combine_chunks()
        )
        self._tensors = run.query(_TENSORS_SQL.format(int(rank))).combine_chunks()
        self._tensor_ids = self._tensors["id"].to_numpy()
        self._sides = [side for side in ("input", "output") if export_options.filter_options.io in ("both", f"{side}s")]
        self.is_single_rank = run.ranks == [0]
        self.selected_steps: set[int] = set()
        """The steps that contain a selected operator."""
        self.last_step, self.last_id = int(self._ops["step"].to_numpy().max(initial=-1)), -1
        """`last_step` is the last step of any operator; `last_id` is the id of the last operator in a selected step."""
        self.report_progress: Callable[[], None] = lambda: None
        self._aliases_by_row = self._select_operators_for_export()
        self._weights_by_step = self._select_weights_for_export()
        self.operator_count = len(self._aliases_by_row)

    def get_step_directory(self, step: int) -> str:
        return f"step_{step}/rank_{self.rank}"

    def __len__(self) -> int:
        return len(self._aliases_by_row) + sum(map(len, self._weights_by_step.values()))

    def _select_operators_for_export(self) -> dict[int, OperatorAlias]:
        """Return the alias of each selected operator, keyed by its row index in the table `ops`."""
        metadata = next(stream.metadata for stream in self._run.streams if stream.rank == self.rank)
        alias_generator, selection, aliases = AliasGenerator(metadata), self._selection, {}
        for row_index, op in enumerate(iter_rows(self._ops.select(_OPERATOR_LOCATION_COLUMNS))):
            if not selection.includes_step(op["step"]):
                continue
            self.last_id = op["id"]
            node = GraphNodeRow(*(op[name] for name in GraphNodeRow._fields))
            if self._live_filter:
                alias = self._live_filter.selected_aliases.get(op["id"])
            else:
                alias = alias_generator.assign_operator_export_alias(
                    op["step"], op["type"], node, op["model"], op["module"], op["phase"]
                )
            if selection.includes_operator(op["id"], op["type"], node, op["module"], op["phase"]) and alias:
                aliases[row_index] = alias
                self.selected_steps.add(op["step"])
        return {row_index: aliases[row_index] for row_index in self._filter_rows_by_dump_mode(list(aliases))}

    def _filter_rows_by_dump_mode(self, rows: list[int]) -> list[int]:
        """Return the `rows` that pass the export options `overflows`, `only_raised` and `only_last`."""
        export_options = self._export_options

        def read_column(name: str) -> dict[int, Any]:
            return dict(zip(rows, self._ops[name].take(pa.array(rows, pa.int64())).to_pylist(), strict=True))

        if export_options.overflows is not None:
            counts = [self._tensors[name].fill_null(0).to_numpy() for name in ("nan", "pos_inf", "neg_inf")]
            non_finite_ids = set(self._tensor_ids[np.any(counts, axis=0)].tolist())
            overflow_rows = [
                row_index
                for row_index, outputs in read_column("outputs").items()
                if not non_finite_ids.isdisjoint(outputs)
            ]
            rows = overflow_rows[: export_options.overflows or None]
        if export_options.only_raised:
            raising_operator_ids = {
                hit.op for hit in self._run.hits if hit.rank == self.rank and hit.rule.startswith(RAISES)
            }
            rows = [
                row_index for row_index, operator_id in read_column("id").items() if operator_id in raising_operator_ids
            ]
        if export_options.only_last:
            models, steps = read_column("model"), read_column("step")
            last_step_by_model = {models[row_index]: steps[row_index] for row_index in rows}
            rows = [row_index for row_index in rows if steps[row_index] == last_step_by_model[models[row_index]]]
        return rows

    def _is_weight_selected(self, name: str) -> bool:
        is_selected = self._selection.includes_operator(
            -1, PARAMETER_TYPE, GraphNodeRow(name), name.rpartition(".")[0], ""
        )
        return is_selected and (self._live_filter is None or self._live_filter.matches_weight(name))

    def _select_weights_for_export(self) -> dict[int, dict[str, int]]:
        """Return, for each selected step, the tensor id of each selected weight by name."""
        export_options = self._export_options
        if (
            "output" not in self._sides
            or export_options.overflows is not None
            or export_options.format.startswith("ieb")
        ):
            return {}
        weights = find_weight_value_ids_per_step(self._run, self.rank, self._ops, cache(self._is_weight_selected))
        steps = [step for step in weights if self._selection.includes_step(step)]
        return {step: weights[step] for step in steps[-1 if export_options.only_last else 0 :]}

    def _get_tensor_rows(self, tensor_ids: list[int]) -> dict[int, dict[str, Any]]:
        rows = self._tensor_ids.searchsorted(np.unique(np.array(tensor_ids, np.int64)))
        return {row["id"]: row for row in self._tensors.take(rows[rows < len(self._tensor_ids)]).to_pylist()}

    def _is_on_selected_device(self, tensor: dict[str, Any]) -> bool:
        device_type, _, device_index = tensor["device"].partition(":")
        devices = self._export_options.devices
        return (
            devices is None
            or device_type.lower() == "cpu"
            or not device_index.isdecimal()
            or int(device_index) in devices
        )

    def _build_export_tensor_slots(
        self, side: str, tensor_ids: list[int], tensors: dict[int, dict[str, Any]]
    ) -> list[ExportSlot]:
        slots = (
            ExportSlot(side, slot_index, tensors[tensor_id])
            for slot_index, tensor_id in enumerate(tensor_ids)
            if tensor_id in tensors
        )
        # A dump reader creates placeholders for tensors that were not dumped. They are not reported as omitted.
        present = (slot for slot in slots if slot.tensor["note"] != TensorNoteCode.NOT_DUMPED)
        return [slot for slot in present if self._is_on_selected_device(slot.tensor)]

    def _generate_operator_export_entries(self) -> Iterator[ExportEntry]:
        selected_rows = list(self._aliases_by_row)
        for start in range(0, len(selected_rows), _OPERATOR_BATCH_SIZE):
            rows = selected_rows[start : start + _OPERATOR_BATCH_SIZE]
            ops = self._ops.take(rows).to_pylist()
            tensors = self._get_tensor_rows(
                [tensor_id for op in ops for side in self._sides for tensor_id in op[f"{side}s"]]
            )
            for row_index, op in zip(rows, ops, strict=True):
                slots = [
                    slot
                    for side in self._sides
                    for slot in self._build_export_tensor_slots(side, op[f"{side}s"], tensors)
                ]
                yield ExportEntry(op["step"], self._aliases_by_row[row_index], slots, op)

    def _generate_weight_export_entries(self, step: int) -> Iterator[ExportEntry]:
        tensors = self._get_tensor_rows(list(self._weights_by_step[step].values()))
        for name, tensor_id in self._weights_by_step[step].items():
            yield ExportEntry(
                step, make_weight_alias(name), self._build_export_tensor_slots("output", [tensor_id], tensors)
            )

    def __iter__(self) -> Iterator[ExportEntry]:
        for entry in self._interleave_operator_and_weight_entries():
            yield entry
            self.report_progress()

    def _interleave_operator_and_weight_entries(self) -> Iterator[ExportEntry]:
        pending_weight_steps = sorted(self._weights_by_step, reverse=True)
        for entry in self._generate_operator_export_entries():
            while pending_weight_steps and pending_weight_steps[-1] < entry.step:
                yield from self._generate_weight_export_entries(pending_weight_steps.pop())
            yield entry
        while pending_weight_steps:
            yield from self._generate_weight_export_entries(pending_weight_steps.pop())
