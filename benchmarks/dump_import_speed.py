"""Time `opscope nan` and `opscope import` on MindSpore dumps of 10,000 and 100,000 files of 16 kB."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from command_timer import measure_subprocess

OPERATORS_PER_ITERATION = 500


def write_dump(root, file_count):
    generator = np.random.default_rng(0)
    for iteration in range(file_count // (2 * OPERATORS_PER_ITERATION)):
        directory, values = (
            root / "rank_0" / "Net" / "0" / str(iteration),
            generator.standard_normal((64, 64), np.float32),
        )
        directory.mkdir(parents=True)
        for operator_index in range(OPERATORS_PER_ITERATION):
            for side_index, side in enumerate(("input", "output")):
                values = values + np.float32(side_index)
                timestamp_us = 1700000000000000 + 2 * operator_index + side_index
                name = f"Add.Default_layer{operator_index}-Block_Add-op0.0.0.{timestamp_us}.{side}.0"
                np.save(directory / f"{name}.DefaultFormat.Float32.npy", values)


def main():
    for file_count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as directory:
            write_dump(Path(directory, "dump"), file_count)
            for command, *arguments in (["nan"], ["import", "-o", Path(directory, "run")]):
                seconds, megabytes = measure_subprocess(
                    [sys.executable, "-m", "opscope", command, Path(directory, "dump"), *arguments]
                )[:2]
                print(f"{command:7} {file_count:8,} files {seconds:6.1f} s {megabytes:6.0f} MB")


if __name__ == "__main__":
    main()
