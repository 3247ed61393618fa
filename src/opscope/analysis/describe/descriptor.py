"""The public descriptor of one operator, and its JSON schema."""

from typing import Any, Literal

import msgspec

from opscope.analysis.describe.descriptor_fields import DescriptorFields
from opscope.analysis.describe.tbe_writer import build_tbe_document

TbeVariant = Literal["build", "select", "check"]


class Descriptor(DescriptorFields):
    """One operator, with everything that decides which kernel runs it."""

    def as_tbe(self, variant: TbeVariant = "build") -> dict[str, Any]:
        """Return the descriptor as Ascend's single-operator JSON, in the job envelope for `variant`."""
        return build_tbe_document(self, variant)


def build_json_schema() -> dict[str, Any]:
    """Return the JSON schema of `Descriptor`."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | msgspec.json.schema(Descriptor)
