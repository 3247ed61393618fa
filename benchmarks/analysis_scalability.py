"""Measure the time and memory of each analysis on generated runs of up to 256 ranks and 10 million operators.

One real rank is recorded three times: healthy, with a NaN in a late step, and with a NaN in its second step. The other
ranks are copies with different rank numbers. It needs 6 GB in the temporary directory, which it frees at the end.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

OPERATORS_PER_RANK = 10_000_000 // 256 + 1
MAX_PEAK_BYTES = 2e9
FAULTY_RANK = 3
COUNT_SQL = "select rank, count(*) as flawed from tensors where nan > 0 group by rank order by rank"
JOIN_SQL = "select o.type, max(t.l2) from tensors t join ops o on o.rank = t.rank and o.id = t.op group by 1"


def record_rank(output_directory, steps, nan_step=None):
    import torch

    import opscope

    torch.manual_seed(0)
    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    optimizer = torch.optim.Adam(model.parameters())
    with opscope.record(output_directory):
        for step in range(steps):
            x = torch.rand(2, 4, 16).sub(0.5 if step == nan_step else 0.0).sqrt()
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    return len(opscope.open_run(output_directory).read_table("ops", ["id"]))


def replicate_rank(source, output_directory, ranks):
    """Copy the single rank of `source` to each of `ranks` in the run at `output_directory`."""
    import pyarrow as pa

    import opscope
    from opscope.store import run_layout, schema, segment_files

    [stream] = opscope.open_run(source).streams
    tables = {
        segment.index: {name: segment.read_table(name) for name in schema.TABLE_SCHEMAS} for segment in stream.segments
    }
    for rank in ranks:
        stream_directory = output_directory / "streams" / f"rank-{rank}"
        stream_directory.mkdir(parents=True)
        run_layout.write_json(stream_directory / run_layout.METADATA_FILE_NAME, stream.metadata | {"rank": rank})
        for segment_index, segment_tables in tables.items():
            renumbered = {
                name: table.set_column(0, "rank", pa.repeat(rank, len(table))) for name, table in segment_tables.items()
            }
            segment_files.write_tables(stream_directory, segment_index, renumbered)
    (output_directory / run_layout.MANIFEST_FILE_NAME).write_bytes(
        (source / run_layout.MANIFEST_FILE_NAME).read_bytes()
    )


def generate_runs(root_directory, ranks):
    operators_per_step = record_rank(root_directory / "three", 3) - record_rank(root_directory / "two", 2)
    steps = -(-OPERATORS_PER_RANK // operators_per_step)
    for name, nan_step, rank_numbers in (
        ("healthy", None, range(ranks)),
        ("one", steps - 2, [FAULTY_RANK]),
        ("all", 1, range(ranks)),
    ):
        operator_count = record_rank(root_directory / f"recorded-{name}", steps, nan_step)
        replicate_rank(root_directory / f"recorded-{name}", root_directory / name, rank_numbers)
    return operator_count


def link_run(root_directory, name, ranks):
    """Hard-link the first `ranks` ranks of the run `name` into a new run. Missing ranks come from the healthy run."""
    output_directory = root_directory / f"{name}-{ranks}"
    for rank in range(ranks):
        stream = Path("streams", f"rank-{rank}")
        (output_directory / stream).mkdir(parents=True)
        for file in (
            root_directory / (name if (root_directory / name / stream).exists() else "healthy") / stream
        ).iterdir():
            os.link(file, output_directory / stream / file.name)
    os.link(root_directory / name / "opscope.json", output_directory / "opscope.json")
    return output_directory


def measure_command(*arguments):
    """Run an opscope command. Return its JSON output, wall seconds, CPU seconds and peak memory in bytes."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "opscope", *map(str, arguments), "--json"], stdout=subprocess.PIPE
    )
    output = json.loads(process.stdout.read())
    usage = os.wait4(process.pid, 0)[2]
    return output, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def iterate_cases(root_directory, ranks, operators, max_differing_ranks):
    """Yield the name of each case, its command, and a predicate that checks the command's output."""
    healthy, one_faulty, all_faulty = (link_run(root_directory, name, ranks) for name in ("healthy", "one", "all"))

    def is_expected_origin(op, rank):
        return (op["type"], op["rank"]) == ("aten.sqrt", rank)

    yield "show", ("show", one_faulty), lambda output: output["coverage"]["operators"] == ranks * operators
    yield "nan", ("nan", one_faulty), lambda output: is_expected_origin(output["origin"], FAULTY_RANK)
    yield "nan, all NaN", ("nan", all_faulty), lambda output: is_expected_origin(output["origin"], 0)
    yield "query", ("query", one_faulty, COUNT_SQL), lambda output: [row["rank"] for row in output] == [FAULTY_RANK]
    yield "query, join", ("query", one_faulty, JOIN_SQL), lambda output: len(output) > 10
    yield "watch", ("watch", one_faulty, "nan"), lambda output: is_expected_origin(output["hits"][0], FAULTY_RANK)
    yield "watch, all NaN", ("watch", all_faulty, "nan"), lambda output: is_expected_origin(output["hits"][0], 0)
    yield "compare", ("compare", healthy, one_faulty), lambda output: output["culprit"]["rank"] == FAULTY_RANK
    if ranks <= max_differing_ranks:
        yield "compare, all differ", ("compare", healthy, all_faulty), lambda output: output["culprit"]["step"] == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument(
        "--differing", type=int, default=16, help="the maximum rank count for runs that differ on every rank"
    )
    options = parser.parse_args()
    costs, is_met = {}, True
    with tempfile.TemporaryDirectory() as temporary_directory:
        root_directory = Path(temporary_directory)
        # Use a separate process, since a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            operators = pool.submit(generate_runs, root_directory, max(options.ranks)).result()
        print(
            "| Command | Ranks | Operators | Wall, s | CPU, s | CPU per operator, µs | Peak, MB |\n" + "|---" * 7 + "|"
        )
        for ranks in sorted(options.ranks):
            for name, command, is_correct in iterate_cases(root_directory, ranks, operators, options.differing):
                output, wall, cpu, peak = measure_command(*command)
                assert is_correct(output), f"{name} gave a wrong answer on {ranks} ranks"
                cost = 1e6 * cpu / (ranks * operators)
                is_met &= peak < MAX_PEAK_BYTES and cost < 1.5 * costs.setdefault(name, cost)
                row = f"{ranks} | {ranks * operators:,} | {wall:.1f} | {cpu:.1f} | {cost:.2f} | {peak / 1e6:.0f}"
                print(f"| {name} | {row} |", flush=True)
    print("Under 2 GB, and linear:", "met" if is_met else "MISSED")
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
