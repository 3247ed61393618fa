"""Start the recording of a child process. A recording puts this directory on the PYTHONPATH of its children.

Any Python interpreter may run this file, also one without opscope, so it uses no syntax newer than Python 3.5's.
multiprocessing's children run it by path, with `INHERITANCE_JSON` and `PARENT_PREFIX` set.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_STATE_VARIABLE = "_OPSCOPE_INHERITANCE"
_STARTUP_DIRECTORY = Path(__file__).parent


class _FrameworkImportReporter:
    """Reports unrecorded work in the run if an interpreter that cannot load opscope imports a framework."""

    def __init__(self, inheritance_json: str, reason: str) -> None:
        self._inheritance_json, self._reason = inheritance_json, reason

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # `importlib.util.find_spec` requests only the package; only an actual import also requests its submodules.
        framework, _, submodule = name.partition(".")
        if submodule and framework in ("torch", "onnxruntime", "openvino", "mindspore") and self._inheritance_json:
            inheritance_json, self._inheritance_json = self._inheritance_json, ""
            try:  # noqa: SIM105
                self._write_unrecorded_process_stream(inheritance_json, framework)
            except (OSError, ValueError, KeyError):
                pass

    def _write_unrecorded_process_stream(self, inheritance_json: str, framework: str) -> None:
        import json

        inheritance = json.loads(inheritance_json)
        root_stream = Path(inheritance["root_stream"])
        root_metadata = json.loads((root_stream / "stream.json").read_text())
        has_ended = inheritance["main"] is None and root_metadata["state"] != "open"
        if has_ended or root_metadata["process"]["root"] != inheritance["root_id"]:
            return
        name = "-".join(["process", inheritance["root_id"], str(os.getpid()), os.urandom(4).hex()])
        stream = root_stream.with_name(name)
        note = "A child process that uses " + framework + " was left unrecorded: " + self._reason + "."
        stream.mkdir()
        metadata = {"rank": 0, "state": "complete", "notes": [note], "unobserved_work": [note]}
        metadata["note_codes"] = ["unobserved_work"]
        (stream / "stream.tmp").write_text(json.dumps(metadata))
        (stream / "stream.tmp").replace(stream / "stream.json")


def _import_parent_opscope_copy() -> None:
    """Import the copy of opscope that holds this file, which the parent may have found through a path of its own."""
    spec = PathFinder.find_spec("opscope", [str(_STARTUP_DIRECTORY.parents[2])])
    if spec and spec.loader and "opscope" not in sys.modules:
        sys.modules["opscope"] = package = module_from_spec(spec)
        spec.loader.exec_module(package)


def _start_recording(inheritance_json: str, parent_prefix: object) -> None:
    try:
        if parent_prefix == sys.prefix:
            _import_parent_opscope_copy()
        from opscope.session.child_process_session import start_child_session_from_json

        start_child_session_from_json(inheritance_json)
    except Exception as error:
        reason = sys.executable + " cannot load opscope (" + str(error) + ")"
        sys.meta_path.insert(0, _FrameworkImportReporter(inheritance_json, reason))


def _import_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _STARTUP_DIRECTORY]
    startup_module = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", startup_module)


if __name__ != "sitecustomize":
    _start_recording(globals()["INHERITANCE_JSON"], globals()["PARENT_PREFIX"])
else:
    try:
        _import_shadowed_sitecustomize()
    finally:
        if _STATE_VARIABLE in os.environ:
            _start_recording(os.environ[_STATE_VARIABLE], os.environ.get(_STATE_VARIABLE + "_PREFIX"))
