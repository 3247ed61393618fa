"""Derive the operator name, module, source line and phase of a dump entry from its name, construct.json and
stack.json.
"""

import itertools
import re
from typing import Any, NamedTuple

from opscope.store.schema import CallSite

_API_ENTRY_PATTERN = re.compile(r"(\w+)\.(.+)\.([0-9]+)\.(forward|backward)", re.S)
_MODULE_ENTRY_PATTERN = re.compile(
    r"(?:Module|Cell)\.(?:(.*)\.)?([^.]+)\.(forward|backward|parameters_grad)(?:\.[0-9]+)?", re.S
)
_STACK_FRAME_PATTERN = re.compile(r"File (.{1,4096}?), line ([0-9]{1,9}), in [^\n]*\n(.*)", re.S)
_LIBRARY_PATH_PATTERN = re.compile(r"[/\\](?:site-packages|dist-packages|lib[/\\]python3[.0-9]*)[/\\]|^<frozen ")
_OPTIMIZER_PARENTS = ("optimizer", "clip_grad")
_OPTIMIZER_PATH_PATTERN = re.compile(r"[/\\](?:torch|mindspore[/\\]\w+)[/\\]optim[/\\]")
_MAX_SOURCE_LENGTH = 400


class MsprobeEntryName(NamedTuple):
    """The parsed name of an entry in dump.json."""

    canonical_name: str
    direction: str
    """forward, backward or parameters_grad."""
    module: str | None
    """The module path, or None for an API call."""
    forward_name: str
    """The name of the corresponding forward entry."""


def _canonicalize_api_name(api: str) -> str:
    """Return ATen's name for a Python operator method, such as `div_` for `__itruediv__`. Other names are unchanged."""
    match = re.fullmatch(r"__(i(?!nvert|nt__|ndex|ter))?(?:true)?(.+)__", api)
    return f"{match[2]}{'_' if match[1] else ''}" if match else api


def parse_msprobe_entry_name(name: str) -> MsprobeEntryName:
    """Parse a `name` such as `Functional.linear.0.backward` or `Module.body.0.Linear.forward.0`."""
    if match := _MODULE_ENTRY_PATTERN.fullmatch(name):
        forward_name = f"{name[: match.start(3)]}forward{name[match.end(3) :]}"
        return MsprobeEntryName(match[2].lower(), match[3], match[1] or "", forward_name)
    if match := _API_ENTRY_PATTERN.fullmatch(name):
        parts = match[2].split(".")
        canonical_name = _canonicalize_api_name(parts[0 if match[1] == "Aten" else -1].lower())
        return MsprobeEntryName(canonical_name, match[4], None, f"{name[: match.start(4)]}forward")
    return MsprobeEntryName("unknown", "forward", None, name)


def _parse_user_call_site_from_stack(frames: list[str]) -> CallSite:
    """Return the first of `frames` outside a library. They are listed innermost first, and may name another machine's
    files.
    """
    matches = [match for frame in frames if (match := _STACK_FRAME_PATTERN.fullmatch(frame))]
    user_frame = next(
        (match for match in matches if not _LIBRARY_PATH_PATTERN.search(match[1])), matches[0] if matches else None
    )
    return (
        CallSite(file=user_frame[1], line=int(user_frame[2]), source=user_frame[3].strip()[:_MAX_SOURCE_LENGTH] or None)
        if user_frame
        else CallSite()
    )


class MsprobeEntryLocations:
    """The parent module, call site and phase of each entry of one step."""

    def __init__(self, construct: dict[str, Any], stack: dict[str, Any]) -> None:
        # Under Megatron, a parent is listed together with its micro step.
        parents = {
            name: parent_entry[0] if isinstance(parent_entry, list) and parent_entry else parent_entry
            for name, parent_entry in construct.items()
        }
        self.parents = {name: parent for name, parent in parents.items() if isinstance(parent, str)}
        self._sites: dict[str, CallSite] = {}
        self._optimizer_entries = {name for name, parent in self.parents.items() if parent in _OPTIMIZER_PARENTS}
        for key, stack_entry in stack.items():
            match stack_entry:
                case [list(names), list(frames)]:
                    self._register_call_sites_from_stack(list(map(str, names)), list(map(str, frames)))
                case list(frames):  # Older releases repeat the stack for each entry.
                    self._register_call_sites_from_stack([key], list(map(str, frames)))

    def _register_call_sites_from_stack(self, names: list[str], frames: list[str]) -> None:
        self._sites |= dict.fromkeys(names, _parse_user_call_site_from_stack(frames))
        # At level L1, construct.json is empty. A closure also has optimizer frames, but outside its user frames.
        if any(map(_OPTIMIZER_PATH_PATTERN.search, itertools.takewhile(_LIBRARY_PATH_PATTERN.search, frames))):
            self._optimizer_entries.update(names)

    def get_site(self, entry: MsprobeEntryName) -> CallSite:
        """Return the call site of `entry`. A backward entry has the site of its forward entry."""
        parent = self.parents.get(entry.forward_name)
        module = parse_msprobe_entry_name(parent).module if parent and entry.module is None else entry.module
        return self._sites.get(entry.forward_name, CallSite())._replace(module=module)

    def get_phase(self, entry: MsprobeEntryName) -> str:
        return "optimizer" if entry.forward_name in self._optimizer_entries else entry.direction
