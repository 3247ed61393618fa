"""Call a C function from a frame that has the file, line and globals of the program's own call.

PyTorch issues a kernel's warnings against the innermost Python frame. That frame decides the reported location, which
filters match, and the registry that suppresses repeats, so it must not be one of opscope's.
"""

import ast
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

from opscope.adapters.pytorch.tracing.dispatch_mode_stack import skip_dynamo_recursively

MAX_TRAMPOLINE_COUNT = 1 << 14

Trampoline = Callable[[Callable[..., Any], Any, Any], Any]
"""`trampoline(function, args, kwargs)` returns `function(*args, **kwargs)`."""


_TRAMPOLINE_SOURCE = """
def trampoline(function, args, kwargs):
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        error.__traceback__ = error.__traceback__.tb_next  # Or a traceback would show the program's line twice.
        raise
"""


def _compile_trampoline_template() -> CodeType:
    """Compile `_TRAMPOLINE_SOURCE` with every instruction on line 1, so that `co_firstlineno` alone sets the line."""
    tree = ast.parse(_TRAMPOLINE_SOURCE)
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt | ast.expr | ast.arg | ast.keyword | ast.excepthandler):
            node.lineno = node.end_lineno = 1
            node.col_offset = node.end_col_offset = 0
    return next(constant for constant in compile(tree, __file__, "exec").co_consts if isinstance(constant, CodeType))


_TRAMPOLINE_TEMPLATE = _compile_trampoline_template()


def call_directly(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The trampoline for a thread that has no Python frame, such as autograd's device threads."""
    return function(*args, **kwargs)


class TrampolineCache:
    """Creates and caches one trampoline per call site."""

    def __init__(self) -> None:
        self.by_instruction: dict[tuple[int, int], Trampoline] = {}
        """Keyed by `id(frame.f_code)` and `frame.f_lasti`. Hashing a code object costs more than an operator."""
        self._code_objects: list[CodeType] = []  # Keeps the ids from being reused.

    def get_trampoline(self, frame: FrameType | None) -> Trampoline:
        if frame is None:
            return call_directly
        code = frame.f_code
        key = id(code), frame.f_lasti
        if (trampoline := self.by_instruction.get(key)) is None:
            if len(self._code_objects) > MAX_TRAMPOLINE_COUNT:
                self.clear_cache()
            relocated_code = _TRAMPOLINE_TEMPLATE.replace(
                co_filename=code.co_filename, co_firstlineno=frame.f_lineno or 1, co_name=code.co_name
            )
            self._code_objects.append(code)
            trampoline = self.by_instruction[key] = FunctionType(relocated_code, frame.f_globals)
        return trampoline

    @skip_dynamo_recursively
    def call_via_call_site_trampoline(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `function` from the source line that called its wrapper. The wrapper must call this method directly."""
        return self.get_trampoline(sys._getframe(1).f_back)(function, args, kwargs)

    def clear_cache(self) -> None:
        self.by_instruction.clear()
        self._code_objects.clear()
