"""Parse and validate the query parameters of a request."""

import re
from collections.abc import Mapping

from opscope.errors import UsageError


class QueryParameters:
    def __init__(self, parameters: Mapping[str, object]) -> None:
        self._parameters = {name: str(value) for name, value in parameters.items() if value is not None}

    def get_text(self, name: str) -> str | None:
        return self._parameters.get(name) or None

    def parse_integer_list_parameter(self, name: str) -> list[int]:
        text = self.get_text(name)
        if text and not re.fullmatch(r"[0-9]{1,18}(,[0-9]{1,18}){0,63}", text):
            raise UsageError(f"{name} must be non-negative integers, got {text[:40]!r}")
        return list(map(int, text.split(","))) if text else []

    def get_integer(self, name: str) -> int | None:
        return next(iter(self.parse_integer_list_parameter(name)), None)

    def get_required_id_parameter(self) -> int:
        if (requested_id := self.get_integer("id")) is None:
            raise UsageError("the URL has no `id` parameter")
        return requested_id
