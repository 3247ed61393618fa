"""Determine the scope of an operator: its thread, phase, module, source line and forward operator."""

import json
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from msgspec import Struct

from opscope.adapters.pytorch import kernel_settings
from opscope.adapters.pytorch.external.launch_and_operand_types import ExternalKernelLaunch, KernelOperand
from opscope.adapters.pytorch.private_api import (
    AUTOGRAD_ENGINE_CODE,
    get_current_autograd_node,
    get_current_graph_task_id,
    get_next_sequence_number,
)
from opscope.recording.operator_call import OperatorScope
from opscope.recording.source_location import (
    NO_SOURCE_LINE,
    USER_CODE,
    SourceFileClassifier,
    SourceLine,
    SourceSiteCache,
)
from opscope.store.schema import CallSite, ExecutionContextRow, GraphNodeRow

_NO_NODE = GraphNodeRow()
_MIN_LINKS_TO_ROTATE = 1 << 12
_MAX_RECENT_LINKS = 1 << 19


@dataclass(slots=True)
class ActiveModuleCall:
    model: str | None
    path: str | None
    frame: FrameType
    caller_lines: tuple[SourceLine, SourceLine] | None = None


class ForwardOperatorLink(Struct, frozen=True, gc=False):
    """The forward operator that created an autograd node."""

    site: CallSite
    operator_id: int


_NO_LINK = ForwardOperatorLink(CallSite(), -1)


class ForwardOperatorLinks:
    """Maps the sequence number of an autograd node to the forward operator that created it. Old links are evicted."""

    def __init__(self) -> None:
        self._recent_links: dict[int, ForwardOperatorLink] = {}
        self._older_links: dict[int, ForwardOperatorLink] = {}
        self._next_unlinked_number = get_next_sequence_number()
        self._latest_operator = _NO_LINK

    def link_new_autograd_nodes_to_operator(
        self, site: CallSite, operator_id: int, tensors: Sequence[torch.Tensor]
    ) -> None:
        """Link the nodes created since the last call to `operator_id` or to the previous operator.

        Autograd creates an operator's node just before it runs, and the nodes of in-place views just after.
        """
        link, end = ForwardOperatorLink(site, operator_id), get_next_sequence_number()
        if end != self._next_unlinked_number:
            for sequence_number in range(max(self._next_unlinked_number, end - 16), end):
                self._recent_links[sequence_number] = self._latest_operator
            self._next_unlinked_number = end
            for tensor in tensors:
                if tensor.requires_grad:
                    self._recent_links[end - 1] = link
                    break
            if len(self._recent_links) > _MAX_RECENT_LINKS:
                self.evict_old_autograd_node_links()
        self._latest_operator = link

    def link_autograd_nodes_to_region(self, site: CallSite, operator_id: int) -> None:
        """Link all nodes created since the last call to `operator_id`."""
        link = ForwardOperatorLink(site, operator_id)
        self._recent_links.update(dict.fromkeys(range(self._next_unlinked_number, get_next_sequence_number()), link))
        self._next_unlinked_number = get_next_sequence_number()

    def link_autograd_node_to_operator(self, sequence_number: int, site: CallSite, operator_id: int) -> None:
        """Link the node `sequence_number` to `operator_id`, replacing any existing link."""
        self._recent_links.update(
            dict.fromkeys(
                range(max(self._next_unlinked_number, sequence_number - 16), sequence_number), self._latest_operator
            )
        )
        self._recent_links[sequence_number] = ForwardOperatorLink(site, operator_id)
        self._next_unlinked_number = max(self._next_unlinked_number, sequence_number + 1)

    def skip_unlinked_autograd_nodes(self) -> None:
        self._next_unlinked_number = get_next_sequence_number()

    def evict_old_autograd_node_links(self) -> None:
        if len(self._recent_links) > _MIN_LINKS_TO_ROTATE:
            self._older_links, self._recent_links = self._recent_links, {}

    def get_forward_operator(self, sequence_number: int) -> ForwardOperatorLink | None:
        if sequence_number >= self._next_unlinked_number:
            self.link_new_autograd_nodes_to_operator(self._latest_operator.site, self._latest_operator.operator_id, ())
        return self._recent_links.get(sequence_number) or self._older_links.get(sequence_number)


def _get_autocast_dtype() -> str | None:
    """Return the name of the active autocast dtype, or None. Inside a dispatch mode, autocast always reads as
    disabled.
    """
    devices = (device for device in ("cuda", "xpu", "mps", "cpu") if torch.is_autocast_enabled(device))
    return next((str(torch.get_autocast_dtype(device)).removeprefix("torch.") for device in devices), None)


class TracerThreadState:
    def __init__(self) -> None:
        self.module_calls: list[ActiveModuleCall] = []
        self.module_depth = 0  # Counted even while nothing is recorded.
        self.optimizer_depth = 0
        self.phase = "forward"
        self.autocast_dtype = _get_autocast_dtype()
        self.belongs_to_ended_step = self.is_autocast_inherited = False
        self.in_dispatch = False  # True inside an operator, and while tracing is suspended.
        self.is_tracing_suspended = self.is_attached = False
        self.forward_links = ForwardOperatorLinks()
        self.last_backward_link: ForwardOperatorLink | None = _NO_LINK
        self.contexts: dict[str, ExecutionContextRow] = {}
        self.last_line: SourceLine = NO_SOURCE_LINE
        self.mode_sensitive_output: torch.Tensor | None = None
        self.expected_probe_operators: tuple[str, ...] = ()
        """The operators still expected, in reverse order, while PyTorch reads one byte of a storage."""
        self.redispatched_operators: list[Any] = []
        """The running DTensor operators. An entry becomes None once the mode has returned `NotImplemented` for it."""
        self.running_launch: tuple[ExternalKernelLaunch, OperatorScope] | None = None
        """The extension function or Triton kernel that is being called."""
        self.pointer_launch: ExternalKernelLaunch | None = None
        """The launch to which the next `data_ptr()` call adds an operand."""
        self.overwritten_operands: list[KernelOperand] = []
        """The operands of pointer launches that the running operator overwrites."""

    def update_autocast_dtype(self) -> None:
        if not self.in_dispatch and self.autocast_dtype != (current_dtype := _get_autocast_dtype()):
            self.autocast_dtype = current_dtype
            self.contexts.clear()


class _TracerThreadLocal(threading.local):
    def __init__(self) -> None:
        self.state = TracerThreadState()


class ScopeTracker:
    """Builds the `OperatorScope` of each operator from the Python stack and the thread's state."""

    def __init__(self, main_path: Path | None) -> None:
        self.thread_local = _TracerThreadLocal()
        self.initial_thread_state = self.thread_local.state
        self.in_setup = True
        self._is_script = main_path is not None
        self._file_kinds = SourceFileClassifier(Path(torch.__file__).parent, [main_path] if main_path else [])
        self.sites = SourceSiteCache()
        self._nodes: dict[str, GraphNodeRow] = {}

    def _find_user_and_library_stack_lines(
        self, frame: FrameType | None, module_calls: list[ActiveModuleCall], depth: int
    ) -> tuple[SourceLine, SourceLine]:
        """Return the innermost user line and library line. Each module call caches the lines of its caller."""
        file_kinds, library_line = self._file_kinds, NO_SOURCE_LINE
        call = module_calls[depth - 1] if depth else None
        boundary_frame = call.frame if call else None
        while frame is not boundary_frame and frame is not None:
            if kind := file_kinds[frame.f_code.co_filename]:
                if kind == USER_CODE:
                    return (frame.f_code.co_filename, frame.f_lineno), library_line
                if library_line is NO_SOURCE_LINE:
                    library_line = (frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        if call is None or frame is None:
            return NO_SOURCE_LINE, library_line
        if call.caller_lines is None:
            call.caller_lines = self._find_user_and_library_stack_lines(frame.f_back, module_calls, depth - 1)
        if library_line is NO_SOURCE_LINE:
            return call.caller_lines
        user_line, _ = call.caller_lines
        return user_line, library_line

    def select_user_and_library_lines(self, lines: Sequence[SourceLine]) -> tuple[SourceLine, SourceLine]:
        """Return the innermost user line and library line of the stored stack `lines`, which is ordered outermost
        first.
        """
        kinds = [self._file_kinds[file or ""] for file, _ in lines]
        classified_lines = list(zip(lines, kinds, strict=True))[::-1]
        relevant_lines = [line for line, kind in classified_lines if kind]
        user_line = next((line for line, kind in classified_lines if kind == USER_CODE), NO_SOURCE_LINE)
        return user_line, relevant_lines[0] if relevant_lines and relevant_lines[0] != user_line else NO_SOURCE_LINE

    def get_source_site(self, frame: FrameType | None) -> CallSite:
        return self.sites[(None, None, *self._find_user_and_library_stack_lines(frame, [], 0))]

    def _create_execution_context_row(self, state: TracerThreadState, phase: str) -> ExecutionContextRow:
        settings_json = json.dumps({"autocast": state.autocast_dtype} | kernel_settings.get_current_torch_settings())
        context = state.contexts[phase] = ExecutionContextRow(phase, threading.current_thread().name, settings_json)
        return context

    def build_current_operator_scope(
        self, state: TracerThreadState, frame: FrameType | None, tensors: Sequence[torch.Tensor]
    ) -> OperatorScope:
        node = get_current_autograd_node()
        if node is not None:
            return self._get_backward_scope(state, frame, node)
        module_calls = state.module_calls
        user_line, library_line = self._find_user_and_library_stack_lines(frame, module_calls, len(module_calls))
        site = self.sites[
            (module_calls[-1].model, module_calls[-1].path, user_line, library_line)
            if module_calls
            else (None, None, user_line, library_line)
        ]
        # DDP and FSDP finish their gradients in callbacks of the engine, which belong to no node.
        phase = state.phase if get_current_graph_task_id() == -1 else "backward"
        if self.in_setup:
            # A script may change its settings at any line of its setup.
            if user_line != state.last_line:
                state.last_line = user_line
                state.contexts.clear()
            phase = self._detect_setup_phase(phase, frame, tensors)
        return OperatorScope(
            site, _NO_NODE, state.contexts.get(phase) or self._create_execution_context_row(state, phase), -1
        )

    def _detect_setup_phase(self, phase: str, frame: FrameType | None, tensors: Sequence[torch.Tensor]) -> str:
        """Return "setup" or `phase` for an operator that runs before any module call.

        A script starts with its setup, whereas a `with` block may start with the forward pass.
        """
        is_constructing = False
        while frame is not None and not is_constructing:
            is_constructing = frame.f_code.co_name in ("__init__", "_apply", "load_state_dict", "from_pretrained")
            frame = frame.f_back
        if not is_constructing and phase == "forward" and torch.is_grad_enabled():
            self.in_setup = not any(tensor.requires_grad and not tensor.is_leaf for tensor in tensors)
        return "setup" if self.in_setup and phase == "forward" and (is_constructing or self._is_script) else phase

    def _get_backward_scope(self, state: TracerThreadState, frame: FrameType | None, node: Any) -> OperatorScope:
        name = node.name()
        if name == "torch::autograd::AccumulateGrad":
            link = state.last_backward_link  # It runs as soon as its gradient has been computed.
        else:
            sequence_number = node._sequence_nr()
            link = state.forward_links.get_forward_operator(sequence_number)
            link = link or self.initial_thread_state.forward_links.get_forward_operator(sequence_number)
            state.last_backward_link = link
        site = link.site if link else self.get_source_site(frame)
        if frame is not None and frame.f_code is not AUTOGRAD_ENGINE_CODE:
            site = self._get_backward_python_site(state, frame, site)
        if name not in self._nodes:
            self._nodes[name] = GraphNodeRow(name.rpartition("::")[2])
        return OperatorScope(
            site,
            self._nodes[name],
            state.contexts.get("backward") or self._create_execution_context_row(state, "backward"),
            link.operator_id if link else -1,
        )

    def _get_backward_python_site(
        self, state: TracerThreadState, frame: FrameType | None, forward_site: CallSite
    ) -> CallSite:
        """Return the site of Python code in the backward pass: a custom backward, a hook, or a checkpoint's
        recomputation.
        """
        user_line, model, module = NO_SOURCE_LINE, forward_site.model, forward_site.module
        while frame is not None and frame.f_code is not AUTOGRAD_ENGINE_CODE:
            if user_line is NO_SOURCE_LINE and self._file_kinds[frame.f_code.co_filename] == USER_CODE:
                user_line = (frame.f_code.co_filename, frame.f_lineno)
            if state.module_calls and frame is state.module_calls[-1].frame:
                model, module = state.module_calls[-1].model, state.module_calls[-1].path
            frame = frame.f_back
        if user_line is NO_SOURCE_LINE:
            return forward_site._replace(model=model, module=module)
        return self.sites[model, module, user_line, NO_SOURCE_LINE]


def get_caller_frame() -> FrameType | None:
    """Return the frame that called the calling function, or None on autograd's own threads."""
    return sys._getframe(1).f_back
