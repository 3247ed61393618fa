"""Decide whether a culprit is correct, from the `blame:` comments in the source files of this package.

A comment lists the faults for which its line is a correct culprit:

- the faulty line, and for a wrong constant, mask, position or chunk order, the line that applies it;
- for a dropped operation, the next line that uses the value, or the reference's line that performs the operation.

The marker `input` is on the lines where a shared layer reads its input. It counts only in the fault's `consumers`.
"""

import re
from collections import defaultdict
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent
_MARKER_PATTERN = re.compile(r"  # blame: ([\w, ]+)$")
_LAYER_PATTERN = re.compile(r"\b(?:blocks|layers)\.(\d+)")


@cache
def read_markers():
    """Map each marker to its (path, line) pairs. Paths are relative to the package, so runs can change checkouts."""
    locations = defaultdict(set)
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        for line_number, line in enumerate(path.read_text().splitlines(), 1):
            if match := _MARKER_PATTERN.search(line):
                for marker in match[1].split(", "):
                    locations[marker].add((path.relative_to(PACKAGE_DIRECTORY).as_posix(), line_number))
    return dict(locations)


def _matches_any_pattern(name, patterns):
    return any(fnmatchcase(name or "", pattern) for pattern in patterns)


def is_expected_culprit(fault, culprit, is_in_reference):
    """Return whether the operator or parameter `culprit` identifies `fault`. A culprit in another layer does not."""
    is_parameter = culprit.type == "parameter"
    layer_match = _LAYER_PATTERN.search((culprit.name if is_parameter else culprit.module) or "")
    if layer_match and fault.layer not in (None, int(layer_match[1])):
        return False
    if is_parameter and _matches_any_pattern(culprit.name, fault.kind.parameters):
        return True
    path = Path(culprit.file or "").as_posix().rpartition(f"/{PACKAGE_DIRECTORY.name}/")[2]
    if is_in_reference != path.startswith("reference/"):
        return False
    markers = [fault.kind.name, *fault.kind.shared_markers]
    if _matches_any_pattern(culprit.module, fault.kind.consumers):
        markers.append("input")
    return any((path, culprit.line) in read_markers().get(marker, ()) for marker in markers)
