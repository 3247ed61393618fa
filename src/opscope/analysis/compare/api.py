"""The public `compare` function: validate its arguments and dispatch to the matching kind of comparison."""

import gc
import math
import os
from collections import abc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from opscope.analysis.compare.alignment.user_mapping import read_user_mapping_config
from opscope.analysis.compare.output_directory import run_in_output_directory
from opscope.analysis.compare.two_program_comparison import ProgramComparison
from opscope.analysis.task_executors import create_executor
from opscope.backend.runtime_target import TORCH_TARGETS, RuntimeTarget, parse_runtime_target
from opscope.errors import UsageError
from opscope.formats.importer.api import open_run
from opscope.numerics.tensor_difference import Tolerance
from opscope.recording.options import parse_options
from opscope.session.script_launcher import parse_script_command
from opscope.store.coded_user_notes import Note
from opscope.store.run_reader import Run

if TYPE_CHECKING:
    from opscope.analysis.compare.result import CompareResult

_RunLike = Run | str | os.PathLike[str]


def compare(
    reference: _RunLike | abc.Callable[..., Any],
    suspect: _RunLike | abc.Callable[..., Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    mapping: str | os.PathLike[str] | abc.Mapping[str, Any] | None = None,
    rerun: bool | None = None,
    on: Sequence[str] | None = None,
    inputs: Any = None,
    sizes: abc.Mapping[str, Any] | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    tensors: bool = False,
    args: Any = None,
    kwargs: abc.Mapping[str, Any] | None = None,
    ranks: bool = False,
    ray: str | None = None,
    steps: str | int | abc.Iterable[int] | None = None,
    exact: bool = False,
    weights: bool | None = None,
    max_size: str | int | None = None,
) -> "CompareResult":
    """Decide whether two runs are identical, differ by rounding or diverge, and if they diverge, find the faulty
    operator.

    `rtol` and `atol` replace opscope's error budgets. `mapping` is a mapping file, or its content. `steps`, such as
    "0-5", limits the comparison to those steps. With `exact`, any differing bit is a divergence. `rerun=False` disables
    operator reruns. Raises RunError if the runs have nothing in common.

    Either run may instead be a script with its arguments, such as "train.py --port". It is recorded with tensors, in a
    child process whose random number generators start from `seed`. `args` is appended to the arguments of each script.
    Two PyTorch modules or functions are each called once, on copies of `args` and `kwargs`. In both forms, `weights`
    and `max_size` are options of the recordings, and `out` is the directory in which the runs are kept.

    With `ranks=True`, `reference` is one run, and its replicas are compared with one another. `ray` is the address of a
    Ray cluster across which the ranks of two runs are distributed.

    With two targets in `on`, `reference` is a model file, and is recorded on both as by `record_model`. With
    `on=["eager", "inductor"]` it is a script with `args`, or a function or module with `args` and `kwargs`. The two
    runs are saved in the directory `out`, if that is given.
    """
    tolerance, user_mapping = _parse_tolerance(rtol, atol), read_user_mapping_config(mapping)
    recording_options = parse_options({"steps": steps, "weights": weights, "max_size": max_size})
    selected_steps = recording_options.get("steps")
    if exact and tolerance:
        raise UsageError("exact=True requires equal bits, and cannot be combined with rtol or atol")
    if selected_steps and (on or ranks):
        raise UsageError("steps selects from two recorded runs, and cannot be combined with on or ranks")

    def compare_recorded_runs(reference_run: Run, suspect_run: Run) -> "CompareResult":
        from opscope.analysis.compare.engine import RunComparison
        from opscope.analysis.compare.rank_selection import exclude_setup_only_ranks

        reference_run, suspect_run = (
            exclude_setup_only_ranks(reference_run, suspect_run),
            exclude_setup_only_ranks(suspect_run, reference_run),
        )
        if (
            "compiler_audit" in suspect_run.metadata
            and "compiled_calls" in reference_run.metadata
            and reference_run.path != suspect_run.path
        ):
            from opscope.analysis.compare.profiles.compiled.result_builder import build_eager_vs_compiled_result

            return build_eager_vs_compiled_result(reference_run, suspect_run, exact=exact)
        with _reduce_garbage_collection():
            options = user_mapping, tolerance, None if on else rerun, create_executor(ray)
            comparison = RunComparison(reference_run, suspect_run, *options, selected_steps=selected_steps, exact=exact)
            return _add_omitted_weights_note(comparison.compare_runs())

    def compare_on_targets(subject: Any, targets: list[RuntimeTarget], output_directory: Path) -> "CompareResult":
        if callable(subject) or any(target.name in TORCH_TARGETS for target in targets):
            if inputs is not None or sizes or tensors or tolerance or mapping or rerun is not None:
                raise UsageError(
                    "a script or a function takes only its own arguments (args, kwargs), a seed and an output directory"
                )
            from opscope.analysis.compare.profiles.compiled.compiled_comparison import compare_eager_with_compiled

            return compare_eager_with_compiled(
                subject,
                targets,
                output_directory,
                keeps_runs=bool(out),
                args=args,
                kwargs=kwargs,
                seed=seed,
                exact=exact,
            )
        if args is not None or kwargs:
            raise UsageError("a model file takes no args or kwargs: pass --inputs")
        from opscope.analysis.compare.profiles.cross_runtime.model_comparison import compare_model_on_targets

        verify_kernels = tolerance is None and not user_mapping.ignore and rerun is not False and not exact
        options: dict[str, Any] = {"inputs": inputs, "sizes": sizes, "seed": seed, "tensors": tensors}
        return compare_model_on_targets(
            subject,
            targets,
            output_directory,
            compare_recorded_runs,
            keeps_runs=bool(out),
            verify_kernels=verify_kernels,
            **options,
        )

    def create_program_comparison(output_directory: Path) -> ProgramComparison:
        return ProgramComparison(output_directory, bool(out), recording_options, compare_recorded_runs)

    is_pair = suspect is not None and not (on or ranks) and inputs is None and not sizes
    if is_pair and (callable(reference) or callable(suspect)):
        if not (callable(reference) and callable(suspect)):
            raise UsageError("a module or a function can only be compared with another module or function")
        if selected_steps or seed:
            raise UsageError(
                "a module or a function is called once, from the current random state: omit steps and seed"
            )
        functions = reference, suspect
        return run_in_output_directory(
            out, lambda directory: create_program_comparison(directory).compare_functions(functions, args, kwargs)
        )
    if is_pair and any(commands := [parse_script_command(reference), parse_script_command(suspect)]):
        if kwargs or not isinstance(args, list | tuple | None):
            raise UsageError("a script takes its arguments as a list in args")
        if not (isinstance(seed, int) and 0 <= seed < 2**32):
            raise UsageError(f"the seed of a script must be an integer from 0 to {2**32 - 1}, got {seed!r}")
        programs = [
            [*command, *map(str, args or ())] if command else _open_run_argument(cast("_RunLike", argument))
            for command, argument in zip(commands, (reference, suspect), strict=True)
        ]
        return run_in_output_directory(
            out, lambda directory: create_program_comparison(directory).compare_scripts(programs, seed)
        )
    if weights is not None or max_size is not None:
        raise UsageError(
            "--no-weights and --max-size apply only when compare records two scripts, modules or functions"
        )
    if ranks:
        other_arguments = (suspect, tolerance, mapping, rerun, on, inputs, sizes, out, args, kwargs)
        if (
            any(argument is not None and argument != {} for argument in other_arguments)
            or tensors
            or callable(reference)
        ):
            raise UsageError("--ranks compares the ranks of one run, and takes no other run, target or tolerance")
        from opscope.analysis.compare.profiles.replicas.replica_comparison import compare_replicas
        from opscope.analysis.compare.rank_selection import compare_replicas_per_process_group

        return compare_replicas_per_process_group(
            open_run(reference), partial(compare_replicas, executor=create_executor(ray), exact=exact)
        )
    if on and suspect is None and not isinstance(reference, Run):
        if isinstance(on, str) or len(on) != 2:
            is_torch = callable(reference) or str(reference).endswith(".py")
            example = "--on eager --on inductor" if is_torch else "--on onnxruntime:opt=none --on onnxruntime"
            raise UsageError(f"name two targets, the reference first: {example}")
        if ray is not None:
            raise UsageError("--ray is for two runs. A model or a script runs on this machine.")
        return run_in_output_directory(
            out, partial(compare_on_targets, reference, [parse_runtime_target(text) for text in on])
        )
    is_for_targets = inputs is not None or sizes or out or tensors or args is not None or kwargs
    if on or suspect is None or is_for_targets or callable(reference) or callable(suspect):
        raise UsageError(
            "compare takes two runs or scripts, one run with --ranks, or one model or script with two targets: "
            "MODEL --on TARGET --on TARGET"
        )
    return compare_recorded_runs(_open_run_argument(reference), _open_run_argument(suspect))


def _add_omitted_weights_note(result: "CompareResult") -> "CompareResult":
    if not (result.reference.omits_weights or result.suspect.omits_weights):
        return result
    note = Note("With --no-weights, weights are compared by statistics, and operators that read them are not rerun.")
    return replace(result, coded_notes=[*result.coded_notes, note])


def _open_run_argument(argument: _RunLike) -> Run:
    if (
        not isinstance(argument, Run)
        and Path(argument).suffix.lower() in (".onnx", ".xml")
        and Path(argument).is_file()
    ):
        raise UsageError(f"{argument} is a model and not a run. Record it first: opscope record -o RUN {argument}")
    return open_run(argument)


def _parse_tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and (isinstance(value, bool) or not (isinstance(value, Real) and 0 <= value < math.inf)):
            raise UsageError(f"{name} must be a finite number >= 0, got {value!r}")
    return None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)


@contextmanager
def _reduce_garbage_collection() -> Iterator[None]:
    """Raise the collection threshold, since the collector would repeatedly traverse a step graph while it is being
    built.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
