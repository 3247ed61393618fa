"""Serialize operators and tensors to the JSON objects that the front end reads."""

from typing import Any

from pygments.lexers.python import PythonLexer

from opscope.report import formatters
from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run

JsonObject = dict[str, Any]
_MAX_SOURCE_LINE_LENGTH = 2000


def serialize_operator(op: Op, side: str | None = None) -> JsonObject:
    """`file` and `line` are the innermost source line of `op`, which may be a library's."""
    keys = ("id", "rank", "step", "phase", "type", "name", "module")
    frame = next(iter(formatters.list_source_frames(op)), None)
    return {key: getattr(op, key) for key in keys} | {
        "side": side,
        "file": frame and formatters.shorten_path(frame.file),
        "line": frame and frame.line,
    }


def tokenize_python_source_line(line: str) -> list[list[Any]]:
    tokens = PythonLexer().get_tokens_unprocessed(line[:_MAX_SOURCE_LINE_LENGTH])
    return [[str(kind).split(".")[1:2], text] for _, kind, text in tokens]


def serialize_operator_with_source(op: Op, run: Run, side: str | None = None) -> JsonObject:
    """Serialize `op` with its location and the source line stored in the run. The source file is never opened."""
    frames = [
        {"file": formatters.shorten_path(file), "line": line, "source": tokenize_python_source_line(source or "")}
        for file, line, source in formatters.list_source_frames(op)
    ]
    return serialize_operator(op, side) | {
        "place": formatters.format_operator_location(op, len(run.ranks) > 1),
        "source": frames[0]["source"] if frames else [],
        "caller": frames[1] if len(frames) > 1 else None,
    }


def serialize_tensor(tensor: Tensor, side: str | None = None, title: str | None = None) -> JsonObject:
    keys = ("id", "rank", "step", "op", "role", "name", "dtype", "shape", "note", "device")
    stats = tensor.stats and {name: value for name, value in vars(tensor.stats).items() if name != "hash"}
    return {key: getattr(tensor, key) for key in keys} | {"side": side, "title": title, "stats": stats}
