"""The result type of `find_nan`."""

from dataclasses import asdict, dataclass, field
from typing import Any

from opscope.analysis.coverage_gaps import CoverageGap, RunVerdict, decide_verdict, serialize_verdict
from opscope.analysis.recorded_content_counts import Coverage
from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run
from opscope.text.notebook_display import NotebookDisplayMixin


@dataclass(frozen=True)
class PathEntry:
    """One tensor on the path from the origin to the harm, with its producer."""

    op: Op
    tensor: Tensor


@dataclass(frozen=True)
class NanResult(NotebookDisplayMixin):
    run: Run = field(repr=False, compare=False)
    coverage: Coverage
    non_finite_tensors: int
    origin: Op | None = None
    tensor: Tensor | None = None
    """The first tensor that contains the NaN or Inf."""
    cause: str | None = None
    harm: str | None = None
    path: list[PathEntry] = field(default_factory=list)
    hidden: bool = False
    """Whether there was harm whose origin was not recorded. Then `origin` is None, and `path` starts at the first
    recorded tensor.
    """
    notes: list[str] = field(default_factory=list)
    replay: str | None = None
    """The command line that replays the origin operator."""
    gaps: list[CoverageGap] = field(default_factory=list)
    """The parts of the program that were not examined."""
    opaque_operators: int = 0
    """How many compiled regions and other opaque operators were examined only at their inputs and outputs."""

    @property
    def verdict(self) -> RunVerdict:
        return "inconclusive" if self.hidden else decide_verdict(self.origin is not None, self.gaps)

    def __repr__(self) -> str:
        if self.origin:
            return f"<originated in {self.origin.type}, step {self.origin.step}: {self.cause}>"
        if self.hidden:
            return "<harm whose origin was not recorded>"
        return f"<inconclusive: {self.gaps[0].description}>" if self.gaps else "<no harmful NaN or Inf>"

    def as_json(self) -> dict[str, Any]:
        keys = ("id", "type", "module", "phase", "step", "file", "line")
        return {
            **serialize_verdict(self.verdict, self.gaps),
            "origin": self.origin and self.origin.as_json(),
            "cause": self.cause,
            "harm": self.harm,
            "hidden": self.hidden,
            "tensor": self.tensor and self.tensor.as_json(),
            "inputs": [tensor.as_json() for tensor in self.origin.inputs] if self.origin else [],
            "path": [
                {key: getattr(entry.op, key) for key in keys} | {"tensor": entry.tensor.id} for entry in self.path
            ],
            "notes": self.notes,
            "replay": self.replay,
            "non_finite_tensors": self.non_finite_tensors,
            "opaque_operators": self.opaque_operators,
            "coverage": asdict(self.coverage),
        }
