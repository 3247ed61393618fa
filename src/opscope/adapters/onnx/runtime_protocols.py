"""The protocols that every graph runtime implements."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from opscope.backend.runtime_target import NamedValues

if TYPE_CHECKING:
    from opscope.adapters.onnx.model_inputs import ModelInputSpec
    from opscope.adapters.onnx.model_loading_and_subgraphs import OnnxModel
    from opscope.adapters.onnx.trace_types import GraphKernel, RuntimeValue

KernelTrace = Iterator[tuple["GraphKernel", Mapping[str, "RuntimeValue"]]]


class ModelObserver(Protocol):
    """One model, prepared for inference and tracing on one runtime."""

    input_specs: list["ModelInputSpec"]
    settings: dict[str, Any]
    state: Any
    """The state that a stateful model carries between inferences. `run_inference` replaces it, and `trace_kernels`
    starts from it.
    """

    def run_inference(self, feeds: NamedValues) -> NamedValues:
        """Run the model on `feeds` without tracing, and return its outputs."""

    def release_resources(self) -> None:
        """Free the resources that only `run_inference` needs."""

    def trace_kernels(self, feeds: Mapping[str, "RuntimeValue"], outputs: dict[str, "RuntimeValue"]) -> KernelTrace:
        """Yield each kernel after it has run, with the values in its scope. At the end, `outputs` contains the model's
        outputs.
        """


class GraphRuntime(Protocol):
    """A runtime that executes ONNX models or OpenVINO IR."""

    name: str
    version: str

    def create_observer(self, path: Path, model: Any, temporary_directory: Path) -> ModelObserver:
        """Prepare the model at `path` for tracing. `model` is that file as an `OnnxModel`, or None for OpenVINO IR."""

    def compile_model(self, model: "OnnxModel") -> Callable[[NamedValues], NamedValues]: ...

    def generate_source(self) -> tuple[str, list[str]]:
        """Return an import statement, and the body of a function that runs the file `model` on the list `inputs`."""
