"""List the distinct kernels of a run, with their use counts and total durations."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from opscope.analysis.describe.descriptor import Descriptor
from opscope.analysis.describe.descriptor_builder import build_descriptor
from opscope.analysis.describe.descriptor_fields import Port
from opscope.analysis.recorded_content_counts import require_non_empty_run
from opscope.store.run_reader import Run

# Groups the operators that are equal in every input of a descriptor, so that each group is described only once.
_EQUIVALENT_OPERATORS_SQL = """
with forms as (
    select rank, id, if(role = 'parameter' and dtype not like '%float%', hash, 0) constant,
        hash(dtype, shape, strides, device, note, constant) form
    from tensors
), ports as (
    select rank, id, unnest(inputs || outputs) tensor, generate_subscripts(inputs || outputs, 1) slot from ops
), joined as (
    select ports.rank, ports.id, bit_xor(hash(form::varchar || ':' || slot)) form
    from ports join forms on forms.rank = ports.rank and forms.id = tensor group by all
)
select min([rank, id]) earliest, count(*) count, sum(duration_ns)::bigint duration_ns
from ops left join joined using (rank, id) group by type, overload, kernel, hash(arguments), form order by earliest
"""


def _format_port_dtypes_and_shapes(ports: list[Port]) -> list[str]:
    """Return the dtype, shape and non-default device layout of each present port."""
    present_ports = (port for port in ports if port.present)
    return [
        f"{port.dtype}{port.shape}" + ("" if port.device_layout in ("ND", None) else f" {port.device_layout}")
        for port in present_ports
    ]


@dataclass
class KernelUsage:
    """One distinct kernel of a run. `op` and `rank` identify its first use; `count` and `duration_ns` cover all
    uses.
    """

    _run: Run = field(repr=False)
    _partial_descriptor: Descriptor = field(repr=False)
    hash: str
    type: str
    op: int
    rank: int
    count: int = 0
    duration_ns: int = 0

    @cached_property
    def descriptor(self) -> Descriptor:
        """The full descriptor of the first operator that uses this kernel."""
        return build_descriptor(self._run, self._run.op(self.op, self.rank))

    def as_json(self) -> dict[str, Any]:
        descriptor = self._partial_descriptor
        return {
            "hash": descriptor.hash,
            "type": descriptor.type,
            "overload": descriptor.overload,
            "count": self.count,
            "op": self.op,
            "rank": self.rank,
            "inputs": _format_port_dtypes_and_shapes(descriptor.inputs),
            "outputs": _format_port_dtypes_and_shapes(descriptor.outputs),
            "attributes": descriptor.attributes,
            "duration_ns": self.duration_ns,
        }


def list_distinct_kernels(run: Run) -> list[KernelUsage]:
    """Return the distinct kernels of `run`, the most frequently used first."""
    require_non_empty_run(run)
    kernels_by_hash: dict[str, KernelUsage] = {}
    for row in run.query(_EQUIVALENT_OPERATORS_SQL).to_pylist():
        rank, operator_id = row["earliest"]
        descriptor = build_descriptor(run, run.op(operator_id, rank), is_complete=False)
        kernel = kernels_by_hash.setdefault(
            descriptor.hash, KernelUsage(run, descriptor, descriptor.hash, descriptor.type, operator_id, rank)
        )
        kernel.count += row["count"]
        kernel.duration_ns += row["duration_ns"] or 0
    return sorted(kernels_by_hash.values(), key=lambda kernel: -kernel.count)
