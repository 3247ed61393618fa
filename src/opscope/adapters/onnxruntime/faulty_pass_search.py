"""Find the optimization level and the optimizer passes of ONNX Runtime that introduce a fault."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from opscope.adapters.onnx.model_loading_and_subgraphs import OnnxModel
from opscope.adapters.onnxruntime.runtime_backend import OPTIMIZATION_LEVELS, OnnxRuntimeBackend
from opscope.backend.runtime_target import NamedValues
from opscope.errors import TargetError
from opscope.text.plurals_and_suggestions import parse_word_set

_LOG_LEVEL_INFO = 1
# The log reports a group of these rules as one transformer, but each can be disabled by its own name.
_REWRITE_RULES = parse_word_set(
    """EliminateIdentity EliminateSlice EliminateDropout UnsqueezeElimination ExpandElimination CastElimination
    CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion
    GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion
    MatMul_BatchNormalization_Fusion ClipQuantRewrite ReluQuantRewrite LabelEncoderFusion"""
)


@contextlib.contextmanager
def _redirect_stderr(file: IO[bytes]) -> Iterator[None]:
    """Redirect file descriptor 2 to `file`. The runtime writes its log directly to that descriptor."""
    saved_descriptor = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)


def _list_applied_optimizer_passes(runtime: OnnxRuntimeBackend, model: OnnxModel, level: str) -> list[str]:
    """Return the names of the passes that may have modified `model` at `level`, according to the runtime's log."""
    options = runtime.create_session_options(model.weights_directory, level)
    options.log_severity_level = _LOG_LEVEL_INFO
    with tempfile.TemporaryFile() as log_file:
        with _redirect_stderr(log_file):
            runtime.create_session(model, options)
        log_file.seek(0)
        names = re.findall(r"GraphTransformer (\S+) modified: 1", log_file.read().decode(errors="replace"))
    rules = sorted(_REWRITE_RULES) if any("RuleBased" in name for name in names) else []
    return list(dict.fromkeys([*rules, *reversed(names)]))


def find_faulty_optimizer_passes(
    runtime: Any, model: OnnxModel, feeds: NamedValues, is_faulty: Callable[[NamedValues], bool]
) -> tuple[str, list[str]] | None:
    """Return the lowest level at which the outputs of `model` are faulty, and the passes of which disabling any one
    removes the fault.

    Return None unless `model` is correct without optimization and faulty at some level up to that of `runtime`.
    """

    def is_faulty_at_optimization_level(level: str, *disabled_passes: str) -> bool | None:
        try:
            return is_faulty(
                runtime.create_session(
                    model, runtime.create_session_options(model.weights_directory, level), *disabled_passes
                )(feeds)
            )
        except TargetError:
            return None

    levels = list(OPTIMIZATION_LEVELS)[: list(OPTIMIZATION_LEVELS).index(runtime.optimization_level) + 1]
    if is_faulty_at_optimization_level("none") is not False:
        return None
    level = next((level for level in levels[1:] if is_faulty_at_optimization_level(level)), None)
    if level is None:
        return None
    return level, [
        name
        for name in _list_applied_optimizer_passes(runtime, model, level)
        if is_faulty_at_optimization_level(level, name) is False
    ]
