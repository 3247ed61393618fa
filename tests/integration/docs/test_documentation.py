"""Tests that the examples of each page run in order and print the documented output, and that the docs are complete."""

import functools
import json
import re
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import openvino
import pytest
import torch
from support import onnx_models
from support.doc_examples import (
    CLI,
    DOCS,
    PAGES,
    REPOSITORY_ROOT,
    DocExample,
    extract_examples,
    extract_inline_code,
    run_example,
    run_shell_line,
    validate_example,
)
from support.run_helpers import build_small_net, write_script

import opscope
from opscope.recording.options import RecordingOptions

# The examples that are parsed but not run, each with its reason. All others are run.
PARSE_ONLY_EXAMPLES = {
    "README.md": {'pip install ".[torch]"': "installs packages"},
    "compile.md": {
        "opscope compare SCRIPT.py --on eager --on inductor [-o DIR] [-- ARGS...]": "a synopsis",
        "opscope compare history_shift_overlap.py --on eager --on inductor": "slow; see test_compare_compiled.py",
    },
    "debug.md": {"opscope debug [--watch RULE] [-o RUN] [--view] train.py [ARGS...]": "a synopsis"},
    "distributed.md": {
        "torchrun --nproc-per-node 8 -m opscope record -o job train.py": "needs torchrun",
        "opscope record -o job train_with_lightning.py": "test_launchers.py runs it",
        "opscope record -o job -m torch.distributed.run --nproc-per-node 8 train.py": "test_launchers.py runs it",
    },
    "mindspore.md": {
        'pip install ".[mindspore]"': "installs packages",
        "opscope record -o run train.py": "needs MindSpore",
        "opscope nan run": "needs MindSpore",
        'with opscope.record("runs/a", tensors=True):': "needs MindSpore",
    },
    "record.md": {
        "opscope record -o RUN [OPTIONS] SCRIPT.py [ARGS...]": "a synopsis",
        "opscope record -o RUN [OPTIONS] -m MODULE [ARGS...]": "a synopsis",
        "opscope record -o RUN [OPTIONS] [--on TARGET] [--inputs X.npz] MODEL.onnx": "a synopsis",
    },
    "scale.md": {
        "pip install '.[ray,s3]'": "installs packages",
        "opscope copy runs/a s3://bucket/runs/a": "needs S3",
        "opscope nan s3://bucket/runs/a": "needs S3",
        "opscope compare s3://bucket/runs/a s3://bucket/runs/b --ray auto": "needs S3 and Ray",
    },
    "viewer.md": {"opscope view run": "serves until Ctrl-C", "opscope view good bad": "serves until Ctrl-C"},
}

# The files and runs that each page assumes to exist. All pages but the README also get the demo programs.
PAGE_PREREQUISITES = {
    "README.md": "src model.onnx compiled.py job dump",
    "compare.md": "fixed",
    "describe.md": "model.onnx",
    "distributed.md": "job single",
    "dumps.md": "run dump",
    "export.md": "dump.json model.xml model.bin",
    "nan.md": "run",
    "reading.md": "run",
    "runtimes.md": "model.onnx x.npz app.py trained",
    "viewer.md": "run good bad",
}
RECORD_COMMANDS = {
    "run": "opscope record -o run --tensors train.py",
    "single": "opscope record -o single replica.py",
    "good": "opscope record -o good attend.py",
    "fixed": "opscope record -o fixed attend.py",
    "bad": "opscope record -o bad attend.py --port",
    "dump": "opscope record -o dumped --steps 0-1 --export mindspore --export-to dump train.py",
    "trained": "opscope record -o trained original.py",
    "job": " && ".join(f"RANK={rank} WORLD_SIZE=2 opscope record -o job replica.py" for rank in (0, 1)),
}
PROGRAMS = {
    "compiled.py": """
        import torch
        torch.compile(torch.nn.Linear(4, 2), backend="eager")(torch.ones(3, 4))
    """,
    "replica.py": """
        import os, torch
        torch.manual_seed(int(os.environ.get("RANK", 9)))  # The fault: each process starts from different weights.
        net = torch.nn.Linear(4, 2)
        net(torch.ones(3, 4)).square().mean().backward()
        torch.optim.SGD(net.parameters(), lr=0.1).step()
    """,
    "app.py": """
        import numpy, onnxruntime
        onnxruntime.InferenceSession("model.onnx").run(None, dict(numpy.load("x.npz")))
    """,
    "original.py": """
        import numpy, torch
        (torch.from_numpy(numpy.load("x.npz")["x"]) @ torch.from_numpy(numpy.load("w.npy"))).relu().sum()
    """,
}
DEMO_DIRECTORY = REPOSITORY_ROOT / "src/opscope/demo"


def copy_into_directory(source, directory):
    (shutil.copytree if source.is_dir() else shutil.copy)(source, directory / source.name)


@pytest.fixture(scope="module")
def get_prerequisite(tmp_path_factory):
    """Return a function that maps the name of a prerequisite file or run to its path, recording each run on first
    use.
    """
    directory = tmp_path_factory.mktemp("prerequisites")
    shutil.copytree(DEMO_DIRECTORY, directory, dirs_exist_ok=True)
    shutil.copytree(DEMO_DIRECTORY, directory / DEMO_DIRECTORY.relative_to(REPOSITORY_ROOT))
    for name, source in PROGRAMS.items():
        write_script(directory, source, name)
    np.savez(directory / "x.npz", x=onnx_models.make_random_array(6, 4))
    np.save(directory / "w.npy", weight := onnx_models.make_random_array(4, 8))
    nodes = [onnx_models.make_onnx_node("MatMul", "x,w", "product"), onnx_models.make_onnx_node("Relu", "product", "y")]
    graph = onnx_models.make_onnx_graph(
        nodes, [onnx_models.make_value_info("x", [6, 4])], [onnx_models.make_value_info("y")], w=weight
    )
    onnx_models.save_onnx_model(directory / "model.onnx", graph)
    convolutions = onnx_models.save_onnx_model(directory / "convolutions.onnx", onnx_models.make_conv_graph())
    openvino.save_model(openvino.Core().read_model(convolutions), directory / "model.xml")
    (directory / "dump.json").write_text(json.dumps({"common_dump_settings": {"path": "dump", "iteration": "0"}}))

    @functools.cache
    def get_path(name):
        if name in RECORD_COMMANDS:
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(directory)
                run_shell_line(RECORD_COMMANDS[name])
        return directory / name

    return get_path


def make_example_namespace():
    """Return the variables that the Python examples assume to be defined."""
    net, x = build_small_net(), torch.randn(6, 4)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

    def train_step(batch):
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()

    model = torch.compile(net, backend="eager")  # Compiling with Inductor would take 30 seconds.
    return {"opscope": opscope, "torch": torch, "model": model, "x": x, "loader": [x] * 9, "train_step": train_step}


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if extract_examples(page)])
def test_the_examples_of_a_page_run_in_order(name, get_prerequisite, tmp_path, monkeypatch):
    namespace = make_example_namespace()  # Its optimizer affects step detection in every recording of this process.
    programs = [] if name == "README.md" else [program.name for program in DEMO_DIRECTORY.glob("*.py")]
    for prerequisite in [*programs, *PAGE_PREREQUISITES.get(name, "").split()]:
        copy_into_directory(get_prerequisite(prerequisite), tmp_path)
    monkeypatch.chdir(tmp_path)
    for example in extract_examples(PAGES[name]):
        if example.title in PARSE_ONLY_EXAMPLES.get(name, ()):
            validate_example(example)
        else:
            run_example(example, namespace)


def test_parse_only_examples_exist_on_their_pages():
    for name, titles in PARSE_ONLY_EXAMPLES.items():
        assert set(titles) <= {example.title for example in extract_examples(PAGES[name])}, name


@pytest.mark.parametrize("name", ["README.md", "guides/nan.md", "guides/difference.md", "guides/kernel.md"])
def test_introductory_pages_have_verified_output(name):
    titles_with_output = {example.title for example in extract_examples(PAGES[name]) if example.expected_output}
    assert titles_with_output - set(PARSE_ONLY_EXAMPLES.get(name, ()))


@pytest.mark.parametrize(
    ("check_example", "block", "expected_error"),
    [
        (run_example, "```sh\nopscope nan missing\n```", "exits with 2"),
        (run_example, "```sh\nopscope --version\n```\n\n```\nopscope 0.0\n```", "does not print"),
        (run_example, "```console\n$ opscope --version\nopscope 0.0\n```", "does not print"),
        (run_example, "```python\nimport opscope\nopscope.find_inf\n```", "find_inf"),
        (validate_example, "```\nopscope inf RUN\n```", "inf"),
        (validate_example, "```sh\nopscope nan RUN [--yaml]\n```", "--yaml"),
        (validate_example, "```sh\ntorchrun -m opscope record --tensor train.py\n```", "--tensor"),
        (validate_example, "```sh\npip install '.[jax]'\n```", "jax"),
        (validate_example, "```python\nopscope.check('run', strict=True)\n```", "strict"),
    ],
)
def test_an_invalid_example_fails(check_example, block, expected_error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [example] = extract_examples(write_script(tmp_path, block + "\n", "page.md"))
    with pytest.raises(Exception, match=expected_error):
        check_example(example)


def test_commands_and_names_in_the_prose_exist():
    for page in PAGES.values():
        for code_span in extract_inline_code(page):
            if re.match("opscope [a-z-]", code_span):
                validate_example(DocExample("sh", code_span))
            elif name := re.fullmatch(r"opscope\.(\w+)(\(.*)?", code_span):
                assert name[1] in opscope.__all__, page.name


def read_reference_rows(heading):
    """Return the table rows under `heading` in reference.md, keyed by each name in their first cell."""
    section = (DOCS / "reference.md").read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|(.*)", section, re.MULTILINE)
    return {name: other_cells for first_cell, other_cells in rows for name in re.findall("`(.*?)`", first_cell)}


def test_the_reference_has_every_command():
    assert {name for name in read_reference_rows("Commands") if name[0] != "-"} == set(CLI.commands)


@pytest.mark.parametrize("command_name", CLI.commands)
def test_every_option_is_on_a_page_of_its_command(command_name):
    """Each option is documented as a flag, as a keyword, or among the shared options in reference.md."""
    rows = read_reference_rows("Commands")
    text = "".join((DOCS / page).read_text() for page in re.findall(r"\]\(([^)#]+)", rows[command_name]))
    flags = {
        flag for parameter in CLI.commands[command_name].params for flag in parameter.opts if flag.startswith("--")
    }
    shared_flags = {name for name, other_cells in rows.items() if name[0] == "-" and f"`{command_name}`" in other_cells}
    assert shared_flags <= flags
    patterns_by_flag = {
        flag: rf"--(no-)?{flag[2:]}(?![\w-])|[|,] `{flag[2:].replace('-', '_')}`" for flag in flags - shared_flags
    }
    assert [flag for flag, pattern in patterns_by_flag.items() if not re.search(pattern, text)] == []


def test_the_reference_has_every_public_name():
    rows = read_reference_rows("Python")
    assert set(rows) <= set(opscope.__all__) <= {*rows, *re.findall("`(.*?)`", "".join(rows.values()))}


def test_the_reference_has_every_environment_variable():
    source = "".join(map(Path.read_text, REPOSITORY_ROOT.glob("src/opscope/**/*.py")))
    used_variables = {
        *re.findall(r"\bOPSCOPE_[A-Z]\w*", source),
        *(f"OPSCOPE_{field.name.upper()}" for field in fields(RecordingOptions)),
    }
    assert {
        name for name in read_reference_rows("Environment variables") if name.startswith("OPSCOPE_")
    } == used_variables


@pytest.mark.parametrize("adapter", ["pytorch", "runtimes", "mindspore"])
def test_the_limits_of_each_adapter_are_linked(adapter):
    assert f"]({adapter}.md#limits)" in PAGES["reference.md"].read_text()
    assert f"](docs/{adapter}.md#limits)" in PAGES["README.md"].read_text()


def test_links_between_pages_resolve():
    broken_links = []
    for page in [*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken_links.append((page.name, path, anchor))
    assert broken_links == []
