"""A mixin that displays results and runs in a notebook, and results in `print`, as they appear in the terminal."""

from collections.abc import Callable
from typing import ClassVar


class NotebookDisplayMixin:
    _create_mime_bundle: ClassVar[Callable[[object], dict[str, str]]]
    """Renders an instance. `opscope.layer_callback_wiring` sets it, since reports belong to a higher layer."""
    _format_plain_report: ClassVar[Callable[[object], str]]
    """Returns the report of an instance as plain text. `opscope.layer_callback_wiring` sets it too."""

    def __str__(self) -> str:
        return self._format_plain_report()

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        return self._create_mime_bundle()

    def _repr_html_(self) -> str:
        return self._repr_mimebundle_()["text/html"]
