"""Resolve the ATen operator type, module path and source line of a node in a Dynamo graph."""

import re
from typing import Any

from torch import fx

from opscope.adapters.pytorch.compiler.fx_subgraph_extraction import CapturedGraph
from opscope.adapters.pytorch.compiler.isolated_call_runner import CallSnapshot
from opscope.adapters.pytorch.private_api import TorchDispatchMode, get_current_autograd_node
from opscope.adapters.pytorch.tracing.call_parser import CallParser
from opscope.adapters.pytorch.tracing.scope_tracker import ScopeTracker
from opscope.recording.source_location import NO_SOURCE_LINE, SourceLine
from opscope.store.schema import CallRow, CallSite

_STACK_FRAME_PATTERN = re.compile(r'File "(.+)", line ([0-9]+)')
_SUBMODULE_ACCESS_PATTERN = re.compile(r"""\._modules\[['"](.+?)['"]\]|\[['"]?(\w+)['"]?\]|\.(\w+)""")
_PRIORITY_BY_KIND = {"mix": 4, "compute": 3, "each": 3, "opaque": 3, "choose": 3, "test": 2, "move": 2, "fill": 1}


class _OperatorLoggingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._call_parser = CallParser()
        self.operator_log: list[tuple[CallRow, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        node = get_current_autograd_node()
        self.operator_log.append(
            (self._call_parser.parse_dispatched_operator_call(op, args, kwargs or {})[0].row, node and node.name())
        )
        return op(*args, **(kwargs or {}))


def find_primary_aten_op_of_node(graph: CapturedGraph, node: fx.Node, snapshot: CallSnapshot) -> tuple[str, str | None]:
    """Return the highest-priority ATen operator that `node` runs eagerly and, for a backward pass, its autograd node's
    name.
    """
    logging_mode = _OperatorLoggingMode()
    try:
        subgraph = graph.extract_subgraph({node}, snapshot, is_dynamic=False)
        log_offsets: list[int] = []

        def run_and_save_operator_log_offsets(*inputs: Any) -> Any:
            log_offsets.append(len(logging_mode.operator_log))
            outputs = subgraph.module.forward(*inputs)
            log_offsets.append(len(logging_mode.operator_log))
            return outputs

        subgraph.snapshot.run_function_on_input_copies(run_and_save_operator_log_offsets, logging_mode)
        entries = (
            [entry for entry in logging_mode.operator_log if entry[1]]
            if snapshot.backward
            else logging_mode.operator_log[slice(*log_offsets)]
        )
    except Exception:  # The node cannot run in isolation, for example inside a vmap.
        entries = []
    if not entries:
        return f"torch.{getattr(node.target, '__name__', node.target)}", None
    row, autograd_node_name = max(
        reversed(entries), key=lambda entry: _PRIORITY_BY_KIND.get(entry[0].kind, 0) + ("backward" in entry[0].type)
    )
    return row.type, autograd_node_name


def _get_module_path(node: fx.Node) -> str | None:
    """Return the module path of `node`. Dynamo stores it as an access expression that starts at a local or a global."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    if not stack:
        return None
    outermost, innermost = stack[0][0], stack[-1][0]
    root = re.match(r"[LG]\[.+?\]", innermost)
    # The compiled function is either a module's `forward` or a function that calls a module.
    prefix = root[0] if root and root[0] == "L['self']" else outermost
    path_matches = _SUBMODULE_ACCESS_PATTERN.findall(
        innermost.removeprefix(prefix) if innermost.startswith(prefix) else ""
    )
    return ".".join(name for name in map("".join, path_matches) if name != "_orig_mod")


def resolve_node_site(node: fx.Node, scope_tracker: ScopeTracker, call_site: CallSite) -> CallSite:
    """Return the site of `node`. `call_site` is where the compiled graph was called."""
    frames: list[SourceLine] = [
        (file, int(line)) for file, line in _STACK_FRAME_PATTERN.findall(node.meta.get("stack_trace") or "")
    ]
    user_line, library_line = scope_tracker.select_user_and_library_lines(frames)
    if user_line is NO_SOURCE_LINE and call_site.file and call_site.line:
        user_line = call_site.file, call_site.line
    relative_path = _get_module_path(node)
    module = call_site.module if relative_path is None else ".".join(filter(None, (call_site.module, relative_path)))
    return scope_tracker.sites[call_site.model, module, user_line, library_line]
