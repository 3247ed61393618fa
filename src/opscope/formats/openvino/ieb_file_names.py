"""Parse and format .ieb file names: `#<execution index>_<Type>_<node>[_iter<k>]_<in|out|blb><port>.ieb`."""

import re
from typing import NamedTuple

MAX_NAME_BYTES = 240
"""OpenVINO keeps only this many trailing bytes after the index, so a long name loses its type."""
FIRST_RESULT_INDEX = 999_900
"""dump_check.py numbers a model's outputs from this index, and gives them no type or port."""

_FILE_NAME_PATTERN = re.compile(
    r"#([0-9]{1,9})_(.*?)(?:(?:_iter([0-9]{1,9}))?_(in|out|blb)([0-9]{1,4}))?\.ieb", re.I | re.S
)
_FILE_NAME_ESCAPES = str.maketrans("\\/ :\0", "___-_")


class IebFileName(NamedTuple):
    index: int  # type: ignore[assignment]  # It hides tuple.index.
    type: str | None
    node: str
    side: str
    """One of in, out, blb (a tensor internal to the node) and result (an output of the model)."""
    port: int = 0
    iteration: int | None = None
    is_truncated: bool = False


def format_ieb_file_name(name: IebFileName) -> str:
    node_name = name.node.translate(_FILE_NAME_ESCAPES)
    iteration_suffix = "" if name.iteration is None or name.side == "blb" else f"_iter{name.iteration}"
    type_prefix = "" if name.type is None else f"{name.type.translate(_FILE_NAME_ESCAPES).replace('_', '')}_"
    text = (
        f"{node_name}.ieb"
        if name.side == "result"
        else f"{type_prefix}{node_name}{iteration_suffix}_{name.side}{name.port}.ieb"
    )
    return f"#{name.index}_{text.encode(errors='replace')[-MAX_NAME_BYTES:].decode(errors='ignore')}"


def parse_ieb_file_name(file_name: str) -> IebFileName | None:
    """Parse `file_name`, or return None if it follows the convention of neither OpenVINO nor dump_check.py."""
    match = _FILE_NAME_PATTERN.fullmatch(file_name)
    if not match:
        return None
    index, text, side = int(match[1]), file_name.partition("_")[2], match[4] and match[4].lower()
    if index >= FIRST_RESULT_INDEX:
        return IebFileName(index, None, text[: -len(".ieb")], "result")
    if not side:
        return None
    is_truncated = len(text.encode(errors="replace")) == MAX_NAME_BYTES
    node_type, separator, node_name = match[2].partition("_")
    if is_truncated or not (node_type and separator):
        node_type, node_name = "", match[2]
    iteration = None if match[3] is None else int(match[3])
    return IebFileName(index, node_type or None, node_name, side, int(match[5]), iteration, is_truncated)
