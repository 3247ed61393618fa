"""Write summaries and tensor statistics as TensorBoard events."""

import io
import math
import time
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from opscope.errors import UsageError, require_packages
from opscope.store.hit_and_summary_events import Summary
from opscope.watchpoints.tensor_measures import MeasuredTensor

_LOGGED_MEASURES = ("min", "max", "mean", "std", "l2", "zeros", "nan", "inf")
_MAX_IMAGES = 16


def encode_png(image: np.ndarray) -> bytes:
    """Return `image` as PNG bytes. uint8 values and floats in [0, 1] keep their brightness; other ranges are
    normalized.
    """
    from PIL import Image

    if image.dtype != np.uint8:
        pixels = image.astype(np.float64)
        finite = pixels[np.isfinite(pixels)]
        minimum, maximum = finite.min(initial=0.0), finite.max(initial=1.0 if finite.min(initial=0.0) >= 0 else -np.inf)
        image = (
            (np.nan_to_num(np.clip((pixels - minimum) / (maximum - minimum or 1.0), 0, 1)) * 255)
            .round()
            .astype(np.uint8)
        )
    encoded = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image).save(encoded, "PNG")
    return encoded.getvalue()


class TensorBoardWriter:
    def __init__(self, output_directory: Path) -> None:
        require_packages("writing events", "tensorboard")
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event_class = event_pb2.Event
        try:
            output_directory.mkdir(parents=True, exist_ok=True)
            self._writer = EventFileWriter(str(output_directory.absolute()), max_queue_size=1000, flush_secs=2)
        except OSError as error:
            raise UsageError(f"cannot write TensorBoard events to {output_directory}: {error.strerror}") from error
        self.value_count = 0

    def _write_tensorboard_event(self, step: int, wall_time: float, values: list[dict[str, Any]]) -> None:
        for value in values:
            value["tag"] = value["tag"].encode(errors="replace").decode()
        self._writer.add_event(self._event_class(wall_time=wall_time, step=step, summary={"value": values}))
        self.value_count += len(values)

    def _build_tensorboard_summary_values(self, tag: str, kind: str, values: np.ndarray) -> list[dict[str, Any]]:
        """Return the fields of the `Summary.Value` messages for one summary of the given `kind`."""
        if kind == "scalar":
            return [{"tag": tag, "simple_value": float(values)}]
        if kind == "histogram":
            lower_edges, upper_edges, counts = values.T
            with np.errstate(over="ignore", invalid="ignore"):
                bin_centers = lower_edges / 2 + upper_edges / 2
                sums = {"num": counts.sum(), "sum": counts @ bin_centers, "sum_squares": counts @ bin_centers**2}
            return [
                {
                    "tag": tag,
                    "histo": {
                        "min": lower_edges[0],
                        "max": upper_edges[-1],
                        "bucket_limit": upper_edges,
                        "bucket": counts,
                    }
                    | sums,
                }
            ]
        if kind == "image":
            dimensions = dict(zip(("height", "width", "colorspace"), values.shape[1:], strict=True))
            return [
                {
                    "tag": tag if len(values) == 1 else f"{tag}/{index}",
                    "image": dimensions | {"encoded_image_string": encode_png(image)},
                }
                for index, image in enumerate(values[:_MAX_IMAGES])
            ]
        from tensorboard.util.tensor_util import make_tensor_proto

        native_values = values if values.dtype.type.__module__ == "numpy" else values.astype(np.float32)
        return [{"tag": tag, "tensor": make_tensor_proto(np.array(native_values))}]

    def add_summaries(self, summaries: Iterable[Summary]) -> None:
        for summary in summaries:
            for values in summary.values:
                # TensorBoard requires each tag to have a single kind.
                tag = summary.tag if summary.kind == "scalar" else f"{summary.tag}/{summary.kind}"
                self._write_tensorboard_event(
                    summary.step, summary.time, self._build_tensorboard_summary_values(tag, summary.kind, values)
                )

    def add_tensor(self, tensor: MeasuredTensor, key: Hashable) -> None:
        """Write the measures of `tensor` as scalars. `key` distinguishes it from the other tensors of its step."""
        location = tensor.where
        tag = f"{tensor.name}/{tensor.role}"
        if tensor.op is not None:
            _, occurrence, side, slot = key  # type: ignore[misc]
            operator_name = (
                location.node if location.phase != "backward" and location.node else f"{location.type}@{location.line}"
            )
            suffixes = [f"#{occurrence}"] * (occurrence > 1) + [f":{side}{slot}"] * (side != "output" or slot > 0)  # type: ignore[has-type]
            tag = "/".join(filter(None, (location.module, location.phase, "".join([operator_name, *suffixes]))))
        measurements = ((name, getattr(tensor, name)) for name in _LOGGED_MEASURES)
        values = [
            {"tag": f"{tag}/{name}", "simple_value": value} for name, value in measurements if not math.isnan(value)
        ]
        self._write_tensorboard_event(tensor.step, time.time(), values)

    def close(self) -> None:
        self._writer.close()
