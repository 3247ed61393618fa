"""Make MindSpore's dump write a graph's tensors to a private directory, and record them from there.

MindSpore reads its dump configuration once per process, so the directory exists for the lifetime of the process. The
configuration selects one iteration, and the iteration counter is set to it for exactly the calls that are recorded.
"""

import atexit
import ctypes
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import mindspore
from mindspore._c_expression import _set_init_iter
from mindspore.graph.api import _JitExecutor, _pynative_executor

from opscope.adapters.mindspore.call_site_and_phase_state import MindSporeProgramState
from opscope.adapters.mindspore.source_line_patch import patch_parser_for_per_call_lines
from opscope.formats.dump_reader_options_and_result import ImportOptions
from opscope.formats.importer.directory_listing import list_files
from opscope.formats.importer.temporary_directory_cleanup import remove_directory_if_owner
from opscope.formats.mindspore.iteration_reader import RankDumpReader
from opscope.formats.mindspore.parameter_roles import infer_parameter_role
from opscope.recording.dump_item_types import DumpedOperator, TensorSource
from opscope.store.schema import WEIGHT_ROLES, CallSite

_NET_NAME = "graphs"
_SKIPPED_ITERATION, _DUMPED_ITERATION = 0, 1
_ALLOWED_PATH_PATTERN = re.compile(r"[\w/-]+", re.ASCII)


@cache
def _create_dump_directory_and_config() -> Path:
    default_parent = os.path.realpath(tempfile.gettempdir())
    directory = Path(
        tempfile.mkdtemp(
            prefix="opscope-", dir=default_parent if _ALLOWED_PATH_PATTERN.fullmatch(default_parent) else "/tmp"
        )
    )
    atexit.register(remove_directory_if_owner, directory, os.getpid())
    common_settings = {
        "dump_mode": 0,
        "path": str(directory),
        "net_name": _NET_NAME,
        "iteration": str(_DUMPED_ITERATION),
        "input_output": 0,
    }
    common_settings |= {"kernels": [], "support_device": list(range(64))}
    config_path = directory / "config.json"
    config_path.write_text(json.dumps({"common_dump_settings": common_settings, "e2e_dump_settings": {"enable": True}}))
    with mock.patch.dict(os.environ, MINDSPORE_DUMP_CONFIG=str(config_path)):
        _set_init_iter(_SKIPPED_ITERATION)  # This reads the configuration.
    return directory


@cache
def _get_dump_enabled_flag() -> ctypes.c_bool:
    """Return MindSpore's internal "a dump is configured" flag, which its API cannot clear.

    While the flag is set, no graph with a complex tensor compiles. Its address is known only for MindSpore 2.10 on
    Linux; elsewhere a dummy flag is returned.
    """
    if sys.platform != "linux" or not mindspore.__version__.startswith("2.10."):
        return ctypes.c_bool()
    library = ctypes.CDLL(str(Path(mindspore.__file__).parent / "lib" / "libmindspore_tools.so"))
    parser = ctypes.c_void_p.in_dll(library, "_ZN9mindspore14DumpJsonParser9instance_E")
    assert parser.value is not None
    return ctypes.c_bool.from_address(parser.value + 1)


def _negate_tensor(tensor: Any) -> Any:
    return -tensor


def is_dump_error(error: Exception) -> bool:
    return "data_dump" in str(error)


class GraphDumper:
    """Enables MindSpore's dump for the recorded graph calls, and collects the dumped files."""

    def __init__(self) -> None:
        self._dump_directory: Path | None = None
        self._has_started = False
        self._rank_dumps: dict[Path, RankDumpReader] = {}
        self.undumpable_keys: set[str] = set()
        """The keys of the differentiated graphs on which the dump would fail."""

    def configure_dump(self) -> None:
        """Configure the dump. Call this as late as possible, because the configuration is read for the device that is
        selected at that time.
        """
        if self._dump_directory is None:
            self._dump_directory = _create_dump_directory_and_config()
            _get_dump_enabled_flag().value = False

    def compile_warmup_graph(self) -> None:
        """Compile a trivial graph with the dump enabled. The first graph that a process compiles determines whether any
        graph can be dumped.
        """
        if not self._has_started:
            self._has_started = True
            with self.override_dump_enabled_flag():
                _JitExecutor(_negate_tensor, 0).compile(_negate_tensor.__name__, mindspore.Tensor(0.0))

    @contextmanager
    def override_dump_enabled_flag(self, is_dumpable: bool = True) -> Iterator[None]:
        """Set the dump flag to `is_dumpable`. Only a graph that is compiled with the flag set gets a graph file with
        its names, lines and dataflow.
        """
        flag = _get_dump_enabled_flag() if self._dump_directory else ctypes.c_bool()
        previous_value, flag.value = flag.value, is_dumpable
        try:
            with patch_parser_for_per_call_lines():
                yield
        finally:
            flag.value = previous_value

    @contextmanager
    def enable_tensor_dump(self, is_dumped: bool) -> Iterator[None]:
        """Dump the graphs that run in this context if `is_dumped`. Graph export is enabled too, because a
        differentiated call can compile.
        """
        with self.override_dump_enabled_flag():
            if not (is_dumped and self._dump_directory):
                yield
                return
            _pynative_executor.sync()
            _set_init_iter(_DUMPED_ITERATION)
            try:
                yield
                _pynative_executor.sync()
            finally:
                _set_init_iter(_SKIPPED_ITERATION)

    def _list_dump_directories(self) -> list[Path]:
        return (
            sorted(self._dump_directory.glob(f"rank_*/{_NET_NAME}/*/{_DUMPED_ITERATION}"))
            if self._dump_directory
            else []
        )

    def delete_dumped_files(self) -> None:
        for directory in self._list_dump_directories():
            shutil.rmtree(directory, ignore_errors=True)

    def record_dumped_operators(self, program_state: MindSporeProgramState) -> bool:
        """Record the dumped operators and delete their files. Return False if nothing was dumped."""
        _pynative_executor.sync()
        try:
            files = {directory: list_files(directory)[directory] for directory in self._list_dump_directories()}
            if not any(files.values()):
                return False
            rank_directory, caller_site = next(iter(files)).parents[2], program_state.get_current_site()
            if rank_directory not in self._rank_dumps:
                self._rank_dumps[rank_directory] = RankDumpReader(rank_directory, ImportOptions())
            for item in self._rank_dumps[rank_directory].read_dump_items_of_iteration(files):
                if isinstance(item, DumpedOperator):  # Weights and arguments are observed directly in the program.
                    item.site = _prefix_site_with_caller_module(caller_site, item.site)
                    item.phase = item.phase if program_state.phase == "forward" else program_state.phase
                    for tensor_source in (*item.inputs, *item.outputs):
                        _reassign_role_from_weight_names(tensor_source, program_state.weight_names)
                    if pending_operator := program_state.sink.begin_operator(item):
                        if program_state.phase == "forward" and item.phase == "optimizer":
                            program_state.sink.label_optimizer_gradient_input(pending_operator)
                        program_state.sink.finish_operator(pending_operator, item.outputs, item.time_ns)
            return True
        finally:
            self.delete_dumped_files()


def _reassign_role_from_weight_names(tensor_source: TensorSource, weight_names: set[str]) -> None:
    """Set the role of `tensor_source` from `weight_names`. A dump lists a graph's arguments among its parameters, so
    its reader can only guess.
    """
    if tensor_source.name and tensor_source.role in (*WEIGHT_ROLES, "value"):
        tensor_source.role = (
            infer_parameter_role(tensor_source.name, is_weight=True) if tensor_source.name in weight_names else "value"
        )


def _prefix_site_with_caller_module(caller_site: CallSite, site: CallSite) -> CallSite:
    """Prefix the module path of `site` with that of `caller_site`. A graph's paths are relative to the cell from which
    it was compiled.
    """
    module_path = (
        caller_site.module if site.module is None else ".".join(filter(None, (caller_site.module, site.module)))
    )
    return (site if site.file else caller_site)._replace(model=caller_site.model, module=module_path)
