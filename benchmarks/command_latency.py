"""Time every command and its Python call on GPT-NeoX training runs of 300, 5,000 and 50,000 operators.

Python calls are timed without their imports. Exits 1 if a command takes over 12 times as long on ten times the
operators.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from command_timer import measure_subprocess

import opscope

# (layer count, step count): both grow, since either may dominate the time.
SIZES = {"small": (1, 1), "usual": (4, 6), "large": (13, 20)}
MAX_TIME_RATIO = 12
SCRIPT = Path(__file__).resolve()
SQL = "select dtype, max(l2) from tensors group by 1"
RECORD_COMMAND, NAN_COMMAND = "record -o out/run --tensors {script} --train", "nan bad"
PYTHON_CALLS_BY_COMMAND = {
    "--help": None,
    RECORD_COMMAND: lambda: record_variant("out/run", tensors=True),
    "show good": None,
    "query good {sql}": lambda: opscope.open_run("good").query(SQL),
    NAN_COMMAND: lambda: opscope.find_nan("bad"),
    "nan bad --html out/nan.html": lambda: opscope.write_html(opscope.find_nan("bad"), "out/nan.html"),
    "compare good bad": lambda: opscope.compare("good", "bad"),
    "compare good bfloat16": lambda: opscope.compare("good", "bfloat16"),
    "check good": lambda: opscope.check("good"),
    "watch good nan": lambda: opscope.watch("good", "nan"),
    "replay good 200": lambda: opscope.replay("good", 200),
    "describe good": lambda: opscope.describe("good"),
    "export good -o out/dump --format mindspore --phase forward": lambda: opscope.export(
        "good", "out/dump", format="mindspore", phase="forward"
    ),
    "import out/dump -o out/imported": lambda: opscope.import_dump("out/dump", "out/imported"),
    "copy good out/copy": lambda: opscope.copy_run("good", "out/copy"),
}


def train_model(variant=None):
    """Train at the size in `SIZES` that the name of the working directory selects."""
    import torch
    import transformers

    torch.manual_seed(0)
    layers, steps = SIZES[Path.cwd().name]
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(num_hidden_layers=layers, **sizes))
    model.to(torch.bfloat16 if variant == "bfloat16" else torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for step, tokens in enumerate(torch.randint(96, (steps, 2, 8))):
        if variant == "bad" and step == steps * 3 // 4:
            model.gpt_neox.layers[layers // 2].input_layernorm.eps = -1.0
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()


def record_variant(variant, **options):
    with opscope.record(variant, **options):
        train_model(variant)


@contextmanager
def change_directory(directory):
    """Change to `directory` and create an empty subdirectory `out`, which is deleted on exit."""
    (directory / "out").mkdir(parents=True)
    os.chdir(directory)
    yield
    shutil.rmtree("out")


def time_call(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_calls(root):
    """Record the runs and print the duration of each Python call as JSON. The first round warms up the imports."""
    seconds = {}
    for size in ("small", *SIZES):
        with change_directory(root / size):
            for variant in ("good", "bad", "bfloat16"):
                record_variant(variant, tensors=variant == "good", overwrite=True)
            seconds[size] = {command: time_call(call) for command, call in PYTHON_CALLS_BY_COMMAND.items() if call}
    print(json.dumps(seconds))


def time_command(command):
    arguments = [word.format(script=SCRIPT, sql=SQL) for word in shlex.split(command)]
    return measure_subprocess([sys.executable, "-m", "opscope", *arguments])[:2]


def main(root):
    call_seconds, measurements = json.loads(subprocess.check_output([sys.executable, SCRIPT, "--calls", root])), {}
    for size in SIZES:
        with change_directory(root / size):
            measurements[size] = {command: time_command(command) for command in PYTHON_CALLS_BY_COMMAND}
    print(f"{'':55}", *(f"{size:>9} {'peak':>7} {'call':>8}" for size in SIZES))
    missed_commands = [
        command
        for command in PYTHON_CALLS_BY_COMMAND
        if measurements["large"][command][0] > MAX_TIME_RATIO * measurements["usual"][command][0]
    ]
    for command, call in PYTHON_CALLS_BY_COMMAND.items():
        cells = [
            "{:7.2f} s {:4.0f} MB ".format(*measurements[size][command])
            + (f"{call_seconds[size][command]:6.2f} s" if call else " " * 8)
            for size in SIZES
        ]
        print(f"{command:55}", *cells, "MISSED" * (command in missed_commands))
    for command in (RECORD_COMMAND, NAN_COMMAND):
        with change_directory(root / "small"):
            os.environ["NUMBA_CACHE_DIR"] = str(Path("out", "numba").resolve())
            print(f"{'The first ' + command.split()[0]:55}", "{:7.2f} s {:4.0f} MB".format(*time_command(command)))
    return 1 if missed_commands else 0


if __name__ == "__main__":
    if "--train" in sys.argv:
        train_model()
    elif "--calls" in sys.argv:
        time_calls(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as name:
            sys.exit(main(Path(name)))
