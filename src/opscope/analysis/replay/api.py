"""`replay`: rerun one operator of a run, all its operators, or a descriptor."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opscope.analysis.describe.api import resolve_descriptor_or_run_operator
from opscope.analysis.describe.descriptor import Descriptor
from opscope.analysis.describe.descriptor_builder import build_descriptor
from opscope.analysis.recorded_content_counts import require_non_empty_run
from opscope.analysis.replay import case_builder, reproducer_export
from opscope.analysis.replay.operator_replay import ReplayOptions, replay_operator, resolve_recorded_and_replay_configs
from opscope.analysis.replay.result_types import ReplayGroup, RunReplay
from opscope.backend.runtime_target import parse_choice, parse_runtime_target
from opscope.errors import RunError, TargetError, UsageError
from opscope.store.op_and_tensor import Op
from opscope.store.row_index import iter_rows
from opscope.store.run_reader import Run

if TYPE_CHECKING:
    from opscope.analysis.describe.api import DescriptorSource

_PRECISION_ALIASES = {
    alias: name
    for name, short in (("float64", "f64"), ("float32", "f32"), ("float16", "f16"), ("bfloat16", "bf16"))
    for alias in (name, short)
}
_VERDICT_ORDER = ("diverged", "refused", "ran", "rounding", "identical")


def parse_replay_options(on: str | None, device: Any, precision: Any) -> ReplayOptions:
    precision_name = precision and parse_choice(
        "precision", str(precision).replace("torch.", "").replace("fp", "f"), _PRECISION_ALIASES
    )
    return ReplayOptions(
        parse_runtime_target(on) if on else None,
        str(device).strip().lower() if device else None,
        precision_name or None,
    )


def _replay_all_operators(run: Run, options: ReplayOptions, rank: int | None, seed: int) -> RunReplay:
    require_non_empty_run(run)
    counts, groups = dict.fromkeys(_VERDICT_ORDER, 0), {}  # type: ignore[var-annotated]
    for chunk in run.iter_table_chunks("ops", rank=rank):
        for op in (Op.from_row(row, run.tensor) for row in iter_rows(chunk)):
            try:
                result = replay_operator(case_builder.build_replay_case_from_operator(run, op, seed), options, run, op)
                verdict, reason = str(result.verdict), result.reason
            except TargetError as error:
                verdict, reason = "refused", str(error)
            counts[verdict] += 1
            if verdict != "identical":
                groups.setdefault(
                    (verdict, op.type), ReplayGroup(verdict, op.type, reason, op.id or 0, op.rank)
                ).count += 1
    sorted_groups = sorted(groups.values(), key=lambda group: _VERDICT_ORDER.index(group.verdict))
    if counts["refused"] == sum(counts.values()):
        raise RunError(
            f"no operator of {run.path} could be replayed{f': {sorted_groups[-1].reason}' if sorted_groups else ''}"
        )
    return RunReplay(counts, sorted_groups)


def replay(
    subject: "DescriptorSource",
    op: Op | int | None = None,
    *,
    on: str | None = None,
    device: Any = None,
    precision: Any = None,
    out: str | os.PathLike[str] | None = None,
    shrink: bool = False,
    rank: int | None = None,
    seed: int = 0,
) -> Any:
    """Rerun an operator on its recorded inputs, as it was recorded or `on` another target, `device` or `precision`.

    `subject` is a run, a descriptor or a descriptor file. Inputs that were not stored are generated from `seed`. With
    `out`, a reproducer is written to that directory, and `shrink` minimizes its inputs.

    Return a ReplayResult, or a RunReplay for a run without `op`. Raise TargetError if the operator cannot be run.
    """
    options, resolved_subject = (
        parse_replay_options(on, device, precision),
        resolve_descriptor_or_run_operator(subject, op, rank),
    )
    if shrink and out is None:
        raise UsageError("--shrink is for a reproducer: pass its output directory with -o")
    run, recorded_op = (None, None) if isinstance(resolved_subject, Descriptor) else resolved_subject
    if run and recorded_op is None:
        if out is not None:
            raise UsageError("a reproducer is for one operator: give its id after the run")
        return _replay_all_operators(run, options, rank, seed)
    prepared = (
        case_builder.build_replay_case_from_operator(run, recorded_op, seed)
        if run and recorded_op
        else case_builder.build_replay_case_from_descriptor(resolved_subject, seed)  # type: ignore[arg-type]
    )
    if out is not None and recorded_op and recorded_op.kind == "allocate":
        raise UsageError(f"{recorded_op.type} only allocates memory, so there is nothing for a reproducer to compare")
    result = replay_operator(prepared, options, run, recorded_op)
    if out is None:
        return result
    descriptor: Any = build_descriptor(run, recorded_op) if run and recorded_op else resolved_subject
    metadata = {
        "name": descriptor.full_name,
        "source": recorded_op and recorded_op.file and f"{Path(recorded_op.file).name}:{recorded_op.line}",
        "recorded with": run and f"{run.metadata.get('framework')} {run.metadata.get('framework_version')}",
        "made-up inputs": ", ".join(prepared.synthetic_inputs),
    }
    configs = resolve_recorded_and_replay_configs(prepared, options, [])
    return replace(
        result,
        reproducer=reproducer_export.write_reproducer(
            prepared.case, descriptor, *configs, Path(out).expanduser(), shrink, metadata
        ),
    )
