"""A compact binary table of all compared value pairs, which is the source of the result table and the error plot."""

import math
import struct
from typing import NamedTuple

import numpy as np

from opscope.analysis.compare.graph.step_graph import GraphValue, StepGraph
from opscope.analysis.compare.graph.value_distance import ValueDistance

PAIR_DTYPE = np.dtype(
    [(name, "<i8") for name in ("rank", "reference_rank", "value", "reference_value", "op", "step", "weak")]
    + [(name, "<f8") for name in ("error", "gain", "allowed")]
)
_pack_row = struct.Struct("<7q3d").pack


class PairMeasurement(NamedTuple):
    reference_value: GraphValue
    suspect_value: GraphValue
    distance: ValueDistance


class PairTable:
    def __init__(self) -> None:
        self._rows = bytearray()
        self.ranks = (0, 0)
        self.step = self.operator_id = 0
        self.verified_scan_ids: set[int] = set()
        """The suspect's scans that were compared in the current step."""
        self.unverified_scan_ids: set[int] = set()
        """The suspect's scans in the current step that differ and have no finite error bound."""
        self.measurements: list[PairMeasurement] = []
        """The pairs of the current step."""

    def record_compared_value_pair(
        self, reference_value: GraphValue, suspect_value: GraphValue, distance: ValueDistance, allowed_error: float
    ) -> None:
        self._rows += _pack_row(
            *self.ranks,
            suspect_value.id,
            reference_value.id,
            self.operator_id,
            self.step,
            distance.is_lower_bound,
            distance.error,
            distance.gain,
            allowed_error,
        )
        self.measurements.append(PairMeasurement(reference_value, suspect_value, distance))
        root_scan = suspect_value.root.scan
        follows_verified_root = (
            suspect_value is not suspect_value.root and root_scan is not None and root_scan.id in self.verified_scan_ids
        )
        is_bounded = allowed_error < math.inf or not distance.error or follows_verified_root
        scans = self.verified_scan_ids if is_bounded else self.unverified_scan_ids
        value: GraphValue | None = suspect_value
        while value is not None:  # The comparison also covers the values from which it was copied or cast.
            if value.scan and (value.size == suspect_value.size or suspect_value.origin == "shard"):
                scans.add(value.scan.id)
            value = value.parent

    def mark_bit_identical_scans_verified(self, reference: StepGraph, suspect: StepGraph) -> None:
        """Count a value as compared if the reference has the same bits, as for a copy or a generator state."""
        hashes = {(value.scan.hash, value.size) for value in reference.values if value.scan and value.scan.has_sketch}
        self.verified_scan_ids.update(v.scan.id for v in suspect.values if v.scan and (v.scan.hash, v.size) in hashes)

    def clear_step_comparison_state(self) -> None:
        self.verified_scan_ids.clear()
        self.unverified_scan_ids.clear()
        self.measurements.clear()

    @property
    def pairs(self) -> np.ndarray:
        return np.frombuffer(self._rows, PAIR_DTYPE)
