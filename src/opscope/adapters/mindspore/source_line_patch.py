"""Give each call of a library function its own source line in a compiled graph.

MindSpore parses a function such as `ops.log` once, so all its calls get the line of one of them. Its debug level fixes
that, but also makes TrainOneStepCell run its network twice. Therefore only the library's module-level functions are
parsed again.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from mindspore.graph import _parse

from opscope.recording.reversible_monkey_patches import PatchStack

_MAX_PARSE_COUNT = 2048
"""The limit for one function in one graph. It bounds the compile time, and terminates the parsing of a recursive
function.
"""


@contextmanager
def patch_parser_for_per_call_lines() -> Iterator[None]:
    parse_counts: Counter[str] = Counter()

    def get_unique_cache_key(original: Callable[[Any], tuple[str, str]], parsed_object: Any) -> tuple[str, str]:
        key, kind = original(parsed_object)
        is_module_function = (
            isinstance(parsed_object, FunctionType) and parsed_object.__qualname__ == parsed_object.__name__
        )
        if (
            is_module_function
            and str(parsed_object.__module__).startswith("mindspore.")
            and parse_counts[key] < _MAX_PARSE_COUNT
        ):
            parse_counts[key] += 1
            return f"{key}_{parse_counts[key]}", kind
        return key, kind

    with PatchStack() as patches:
        patches.wrap_function(_parse, "get_object_key", get_unique_cache_key)
        yield
