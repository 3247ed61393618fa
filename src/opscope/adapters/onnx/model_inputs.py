"""Load a model's inputs from files or generate them at random, and validate them against the model's declared
inputs.
"""

import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from opscope.errors import UsageError
from opscope.text.plurals_and_suggestions import format_suggestions

InputSource = str | os.PathLike[str] | Mapping[str, Any]
_MAX_RANDOM_ELEMENTS = 1 << 31


class ModelInputSpec(NamedTuple):
    """One input as the model declares it."""

    name: str
    dtype: np.dtype | None
    """None for a sequence or an optional."""
    shape: tuple[int | str, ...] | None
    """A dynamic dimension is a string: its symbolic name, which may be empty."""
    is_required: bool = True
    kind: str = "tensor_type"

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype or self.kind.removesuffix('_type')}{_format_shape(self.shape)})"


def _format_shape(sizes: Sequence[int | str] | None) -> str:
    return "" if sizes is None else f"[{', '.join(str(size) or '?' for size in sizes)}]"


def get_input_specs(graph: onnx.GraphProto) -> list[ModelInputSpec]:
    initializer_names, input_specs = {tensor_type.name for tensor_type in graph.initializer}, []
    for graph_input in graph.input:
        kind, tensor_type = graph_input.type.WhichOneof("value") or "", graph_input.type.tensor_type
        sizes = (
            dimension.dim_value if dimension.HasField("dim_value") and dimension.dim_value >= 0 else dimension.dim_param
            for dimension in tensor_type.shape.dim
        )
        dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type) if tensor_type.elem_type else None
        is_required = graph_input.name not in initializer_names and kind != "optional_type"
        input_specs.append(
            ModelInputSpec(
                graph_input.name, dtype, tuple(sizes) if tensor_type.HasField("shape") else None, is_required, kind
            )
        )
    return input_specs


def _sort_numerically(paths: Any) -> list[Path]:
    """Sort `paths` by the integers in their file names."""
    return sorted(paths, key=lambda path: [int(digits) for digits in re.findall(r"[0-9]+", path.name)])


def _read_protobuf_input(path: Path, input_spec: ModelInputSpec) -> tuple[str, Any]:
    """Return the name and the value of the input in the `.pb` file `path`."""
    data = path.read_bytes()
    if input_spec.kind == "sequence_type":
        return input_spec.name, numpy_helper.to_list(onnx.SequenceProto.FromString(data))
    if input_spec.kind == "optional_type":
        return input_spec.name, numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
    tensor = onnx.TensorProto.FromString(data)
    return tensor.name, numpy_helper.to_array(tensor, str(path.parent))


def _read_input_batches_from_path(path: Path, input_specs: list[ModelInputSpec]) -> list[dict[str, Any]]:
    """Read the batches in `path`: an .npy, .npz or .pb file, or a directory of .npy files, .pb files or ONNX test data
    sets.
    """
    feedable_specs = [
        input_spec for input_spec in input_specs if input_spec.is_required or input_spec.kind == "optional_type"
    ]
    if path.is_dir():
        dataset_directories = _sort_numerically(path.glob("test_data_set_*"))
        if dataset_directories:
            return [
                batch
                for dataset_directory in dataset_directories
                for batch in _read_input_batches_from_path(dataset_directory, input_specs)
            ]
        files, input_names = _sort_numerically(path.glob("input_*.pb")), {input_spec.name for input_spec in input_specs}
        loaded_inputs = [
            (input_spec, *_read_protobuf_input(file, input_spec))
            for file, input_spec in zip(files, feedable_specs, strict=False)
        ]
        batch = {name if name in input_names else input_spec.name: value for input_spec, name, value in loaded_inputs}
        return [batch or {file.stem: np.load(file) for file in path.glob("*.[nN][pP][yY]")}]
    if not input_specs and path.suffix.lower() in (".pb", ".npy"):
        raise UsageError(f"{path} contains an input, but the model takes no inputs. Omit --inputs.")
    if path.suffix.lower() == ".pb":
        loaded = _read_protobuf_input(path, input_specs[0])[1]
    else:
        with path.open("rb") as file:
            loaded = np.load(file)
            if not isinstance(loaded, np.ndarray):
                positional_names = {f"arr_{index}": input_spec.name for index, input_spec in enumerate(feedable_specs)}
                return [{positional_names.get(name, name): loaded[name] for name in loaded}]
    if len(feedable_specs) != 1:
        raise UsageError(
            f"{path} contains one array, but the model takes {', '.join(map(str, input_specs))}. Pass an .npz file."
        )
    return [{feedable_specs[0].name: loaded}]


def _validate_input_dtype_and_shape(value: Any, input_spec: ModelInputSpec, source_name: str) -> Any:
    """Return `value` as a C-contiguous array. Raise UsageError if its dtype or shape differs from `input_spec`."""
    if input_spec.dtype is None:
        return value
    array = np.asarray(value)
    if array.dtype.kind in "US" and input_spec.dtype.kind == "O":
        array = array.astype(str).astype(object)
    elif array.dtype.kind == "V" and array.itemsize == input_spec.dtype.itemsize:
        array = array.view(input_spec.dtype)  # NumPy saves bfloat16 and other extension dtypes as raw bytes.
    if array.dtype.newbyteorder("=") != input_spec.dtype:
        raise UsageError(
            f"the input {input_spec.name} in {source_name} is {array.dtype}, and the model takes {input_spec.dtype}"
        )
    is_shape_compatible = input_spec.shape is None or (
        array.ndim == len(input_spec.shape)
        and all(
            isinstance(size, str) or size == actual_size
            for size, actual_size in zip(input_spec.shape, array.shape, strict=True)
        )
    )
    if not is_shape_compatible:
        raise UsageError(
            f"the input {input_spec.name} in {source_name} has the shape {list(array.shape)}, "
            f"and the model takes {_format_shape(input_spec.shape)}"
        )
    return np.asarray(array, input_spec.dtype, order="C")


def _validate_batch_against_input_specs(
    batch: Mapping[str, Any], input_specs: list[ModelInputSpec], source_name: str
) -> dict[str, Any]:
    """Validate the names and values in `batch`, and set omitted optional inputs to None."""
    specs_by_name = {input_spec.name: input_spec for input_spec in input_specs}
    expected_inputs_hint = (
        f"The model takes "
        f"{', '.join(str(input_spec) for input_spec in input_specs if input_spec.is_required) or 'no inputs'}."
    )
    for name in batch.keys() - specs_by_name.keys():
        raise UsageError(
            f"{source_name} contains {name!r}, which is not a model input. "
            f"{expected_inputs_hint}{format_suggestions(str(name), specs_by_name, 0.6)}"
        )
    for input_spec in input_specs:
        if input_spec.is_required and input_spec.name not in batch:
            raise UsageError(f"{source_name} lacks the input {input_spec.name!r}. {expected_inputs_hint}")
    optional_defaults = {input_spec.name: None for input_spec in input_specs if input_spec.kind == "optional_type"}
    return optional_defaults | {
        name: _validate_input_dtype_and_shape(value, specs_by_name[name], source_name) for name, value in batch.items()
    }


def _generate_random_input(
    input_spec: ModelInputSpec, sizes: Mapping[str, Any], generator: np.random.Generator
) -> np.ndarray:
    shape = sizes.get(input_spec.name)
    if not isinstance(shape, tuple | list):
        shape = (
            None
            if input_spec.shape is None
            else [sizes.get(size, size) if isinstance(size, str) else size for size in input_spec.shape]
        )
    if input_spec.dtype is None or input_spec.dtype.kind == "O":
        raise UsageError(f"the input {input_spec} cannot be generated at random. Pass it with --inputs.")
    if shape is None or not all(isinstance(size, int) for size in shape):
        size_flags = [f"--size {size}=1" for size in dict.fromkeys(shape or ()) if size and isinstance(size, str)]
        example_shape = "x".join(str(size) if isinstance(size, int) else "1" for size in shape or [""])
        example = (
            " ".join(size_flags)
            if size_flags and "" not in (shape or ())
            else f"--size {input_spec.name}={example_shape}"
        )
        raise UsageError(f"the input {input_spec} has dynamic sizes. Give --inputs, or the sizes, such as: {example}")
    if np.prod(shape, dtype=float) > _MAX_RANDOM_ELEMENTS:
        raise UsageError(f"a random input {input_spec.name} of shape {list(shape)} would have more than 2**31 elements")
    values: np.ndarray
    if input_spec.dtype.kind in "iub" or "int" in input_spec.dtype.name:
        # 0 and 1 are valid as token ids, type ids and indices. An all-zero mask would mask out every position.
        values = (
            np.ones(shape)
            if "mask" in input_spec.name
            else generator.integers(0, 256 if input_spec.dtype == np.uint8 else 2, shape)
        )
    else:
        values = generator.standard_normal(shape, np.float32)
    return np.asarray(values).astype(input_spec.dtype)


def load_input_batches(
    input_specs: list[ModelInputSpec],
    sources: InputSource | Sequence[InputSource] | None,
    sizes: Mapping[str, Any] | None,
    seed: int,
) -> list[dict[str, Any]]:
    """Return one batch for each source, or for each data set in it. Without `sources`, return one random batch
    generated from `seed`.
    """
    if not sources and not isinstance(sources, Mapping):
        known_names = {input_spec.name for input_spec in input_specs} | {
            size for input_spec in input_specs for size in input_spec.shape or () if isinstance(size, str)
        }
        for name in (sizes or {}).keys() - known_names:
            raise UsageError(f"{name!r} is neither an input nor a dynamic size of {', '.join(map(str, input_specs))}")
        normalized_sizes = {
            size_name: (size_value,)
            if isinstance(size_value, int) and size_name in {spec.name for spec in input_specs}
            else size_value
            for size_name, size_value in (sizes or {}).items()
        }
        generator = np.random.default_rng(seed)
        random_batch = {
            input_spec.name: _generate_random_input(input_spec, normalized_sizes, generator)
            for input_spec in input_specs
            if input_spec.is_required
        }
        return [_validate_batch_against_input_specs(random_batch, input_specs, "the random batch")]
    input_batches = []
    for source in [sources] if isinstance(sources, str | os.PathLike | Mapping) else sources:
        if isinstance(source, Mapping):
            input_batches.append(_validate_batch_against_input_specs(source, input_specs, "the batch"))
            continue
        try:
            input_batches += [
                _validate_batch_against_input_specs(batch, input_specs, str(source))
                for batch in _read_input_batches_from_path(Path(source).expanduser(), input_specs)
            ]
        except (OSError, ValueError, EOFError, DecodeError, zipfile.BadZipFile) as error:
            reason = "it contains pickled objects or is not a NumPy file" if "pickle" in str(error) else error
            raise UsageError(f"cannot read the inputs in {source}: {reason}") from error
    return input_batches
