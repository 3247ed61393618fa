"""Run a script or a module in this process, as `python` would."""

import builtins
import importlib.util
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from opscope.errors import UsageError

_SIGINT_EXIT_STATUS = 130


class ScriptRunner:
    def __init__(self, arguments: list[str]) -> None:
        """`arguments` is `SCRIPT ARGS...` or `-m MODULE ARGS...`."""
        self.has_failed = False
        self._module_name: str | None = None
        self._argv = arguments
        if arguments[0].startswith("-m"):
            self._argv = [arguments[0][2:], *arguments[1:]] if arguments[0][2:] else arguments[1:]
            if not self._argv:
                raise UsageError("-m requires a module name")
            self._module_name = self._argv[0]
            sys.path[0] = str(Path.cwd())
            self.user_code_path = _find_package_path(self._module_name)
            return
        self.user_code_path = Path(arguments[0]).absolute()
        if not self.user_code_path.is_file():
            hint = " Leave out `python`: opscope runs the script itself." if arguments[0].startswith("python") else ""
            raise UsageError(f"there is no script {arguments[0]}.{hint}")
        sys.path[0] = str(self.user_code_path.resolve().parent)

    def run_program(self) -> None:
        """Run the script or module as `__main__`. Raise `SystemExit` unless it returns normally."""
        sys.argv = self._argv
        try:
            if self._module_name:
                self._run_module(self._module_name)
            else:
                self._run_script()
        except SystemExit as exit_request:
            self.has_failed = is_exception_a_failure_exit(exit_request)
            raise
        except BaseException as error:
            self.has_failed = True
            traceback = _strip_internal_frames(error.__traceback__)
            sys.excepthook(type(error), error.with_traceback(traceback), traceback)
            # Keeps the tensors of the failing frames alive, so that they can be scanned when the recording closes.
            sys.last_traceback = traceback
            raise SystemExit(_SIGINT_EXIT_STATUS if isinstance(error, KeyboardInterrupt) else 1) from None

    def _run_module(self, name: str) -> None:
        # `python -m` calls this function. `runpy.run_module` would restore __main__ and argv[0] when it returns, before
        # the program's threads and exit handlers have run.
        _create_main_module()
        sys.argv[0] = "-m"
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]

    def _run_script(self) -> None:
        # Unlike runpy, this leaves argv[0] as it was typed, and __main__ in place for threads that outlive the script.
        file, main = str(self.user_code_path), _create_main_module()
        vars(main).update(__file__=file, __loader__=SourceFileLoader("__main__", file))
        exec(compile(self.user_code_path.read_bytes(), file, "exec", dont_inherit=True), vars(main))


def is_exception_a_failure_exit(error: BaseException | None) -> bool:
    """Whether a program that ends with `error` has failed. Python exits with status 0 for the codes None and 0."""
    if isinstance(error, SystemExit):
        return not (error.code is None or (isinstance(error.code, int) and error.code == 0))
    return error is not None and not isinstance(error, GeneratorExit)


def _create_main_module() -> ModuleType:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    return main


def _strip_internal_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Return `traceback` without the frames of opscope and runpy."""
    entries = []
    while traceback:
        entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        if str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0] not in ("opscope", "runpy"):
            traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def _find_package_path(module_name: str) -> Path:
    top_level_name = module_name.partition(".")[0]
    spec = importlib.util.find_spec(top_level_name) if top_level_name else None
    if spec is None:
        raise UsageError(f"there is no module {module_name}")
    return Path(next(iter(spec.submodule_search_locations or ()), spec.origin or top_level_name))
