"""Create a reproducer's directory, and write the script that runs the suspect and the reference and compares their
outputs.
"""

import contextlib
import inspect
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opscope.backend.operator_case import ReproducerSource
from opscope.errors import UsageError
from opscope.numerics import relative_error
from opscope.store.directory_creation_and_deletion import create_private_directory

SCRIPT_FILE_NAME = "reproduce.py"

_HEADER_SOURCE = '''\
"""Runs one computation in two ways and compares them. Exits with 1 if they show a fault, and 2 on an error."""

import math
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

import numpy as np'''

_COMPARISON_SOURCE = """\
def exceeds_tolerance(slot, actual, expected, allowed):
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.size != expected.size:
        print(f"output {slot}: the shape is {actual.shape}, and should be {expected.shape}")
        return True
    shape, actual, expected = actual.shape, actual.ravel(), expected.ravel()
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if same.all():
        print(f"output {slot}: the same")
        return False
    if actual.dtype.kind in "fc":
        relative_error = measure_relative_error(iterate_chunks(expected, actual))
        error = combine_errors(relative_error.l2, relative_error.peak)
    else:
        error = 1 - same.mean()
    with np.errstate(all="ignore"):
        errors = np.abs(actual.astype(np.result_type(actual, np.float64)) - expected)
    index = np.where(same, -1, errors).argmax()
    print(f"output {slot}: {np.sum(~same)} of {actual.size} differ, by {error:.3g}; rounding explains {allowed:.3g}")
    print(f"  worst at {list(map(int, np.unravel_index(index, shape)))}: {actual[index]} against {expected[index]}")
    return not error <= allowed


if __name__ == "__main__":
    sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(2))
    print(f"{ABOUT['operator']}: {ABOUT['suspect']} against {ABOUT['reference']}")
    outputs = suspect()
    failures = [exceeds_tolerance(slot, *args) for slot, args in enumerate(zip(outputs, reference(), ALLOWED))]"""

_NON_FINITE_CHECK_TEMPLATE = """\
    non_finite_count = sum(int(np.{test}(output).sum()) for output in outputs)
    print(f"{word} in the result: {{non_finite_count}}; in the inputs: 0")
    failures.append(non_finite_count > 0)"""

_FOOTER_SOURCE = """\
    print("The fault reproduces." if any(failures) else "The fault does not reproduce.")
    sys.exit(any(failures))
"""


@contextlib.contextmanager
def stage_output_in_temporary_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory whose files are moved to `output_directory` only on success. Raise UsageError if
    `output_directory` is not empty.
    """
    try:
        if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
            raise UsageError(f"{output_directory} is not empty. Pass a new or empty directory for the reproducer.")
        create_private_directory(output_directory)
        with tempfile.TemporaryDirectory(dir=output_directory) as temporary_directory:
            yield Path(temporary_directory)
            for file in Path(temporary_directory).iterdir():
                shutil.move(file, output_directory)
    except OSError as error:
        raise UsageError(f"cannot write the reproducer to {output_directory}: {error.strerror or error}") from error


def _read_relative_error_source() -> str:
    """Return the source of `relative_error` after its imports, which `_HEADER_SOURCE` repeats."""
    return inspect.getsource(relative_error).partition("import numpy as np\n")[2].strip()


def write_reproducer_script(
    output_directory: Path,
    sources: Sequence[ReproducerSource],
    metadata: Mapping[str, str | None],
    allowed_errors: Sequence[float],
    non_finite_kind: str | None,
) -> None:
    """Write `reproduce.py`. `sources` define the functions `suspect` and `reference`. Text from a run is inserted only
    as the `repr` of a string.
    """
    imports = sorted({line for source in sources for line in source.imports}, key=lambda line: (line[0] == "f", line))
    metadata_lines = "".join(f"    {key!r}: {str(value)!r},\n" for key, value in metadata.items() if value)
    allowed_errors_text = ", ".join("np.inf" if error == math.inf else f"{error:.3g}" for error in allowed_errors)
    constants = (
        f"HERE = Path(__file__).parent\nABOUT = {{\n{metadata_lines}}}\nALLOWED = [{allowed_errors_text}]  "
        f"# relative, for each output"
    )
    blocks = filter(None, dict.fromkeys(block for source in sources for block in source.blocks))
    non_finite_check = (
        [_NON_FINITE_CHECK_TEMPLATE.format(word=non_finite_kind, test=f"is{non_finite_kind.lower()}")]
        if non_finite_kind
        else []
    )
    sections = [
        "\n".join([_HEADER_SOURCE, *imports, "", constants]),
        *blocks,
        _read_relative_error_source(),
        "\n".join([_COMPARISON_SOURCE, *non_finite_check, _FOOTER_SOURCE]),
    ]
    (output_directory / SCRIPT_FILE_NAME).write_text("\n\n\n".join(sections), encoding="utf-8")
