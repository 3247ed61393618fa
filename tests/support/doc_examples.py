"""Extract the examples from the Markdown pages, and run or validate them."""

import ast
import contextlib
import inspect
import io
import itertools
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec
import typer

import opscope
from opscope.cli.main import app, main
from support.run_helpers import REPOSITORY_ROOT

DOCS = REPOSITORY_ROOT / "docs"
PAGES = {"README.md": REPOSITORY_ROOT / "README.md"} | {
    str(page.relative_to(DOCS)): page for page in sorted(DOCS.glob("**/*.md"))
}
CLI = typer.main.get_command(app)
_CODE_FENCE_PATTERN = re.compile(r"^ *```(\w*)\n(.*?)^ *```\n", re.DOTALL | re.MULTILINE)
_DATA_DECODERS = {"toml": msgspec.toml.decode, "json": msgspec.json.decode}


@dataclass
class DocExample:
    """A shell line with its expected output lines, or a code block in another language."""

    language: str
    source: str
    expected_output: tuple[str, ...] = ()

    @property
    def title(self):
        return self.source.splitlines()[0].partition("  #")[0].strip()


def extract_examples(page):
    """Return the examples of `page`.

    A block without a language is the output of the `sh` block directly above it. Otherwise it is commands if it has
    any, or else prose.
    """
    text, examples, shell_block_end = page.read_text(), [], None
    for block in _CODE_FENCE_PATTERN.finditer(text):
        language, body = block.groups()
        if not language and shell_block_end and text[shell_block_end : block.start()].isspace():
            examples[-1].expected_output = tuple(body.splitlines())
        elif language == "console":
            for command, *expected_output in map(str.splitlines, re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]):
                examples.append(DocExample("sh", command, tuple(expected_output)))
        elif language == "sh" or (not language and re.search(r"^opscope ", body, re.MULTILINE)):
            examples += [DocExample("sh", line) for line in body.replace("\\\n", "").splitlines() if line.strip()]
        elif language:
            examples.append(DocExample(language, body))
        shell_block_end = block.end() if language == "sh" else None
    return examples


def extract_inline_code(page):
    """Return the inline code spans of `page`, outside fenced blocks."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", _CODE_FENCE_PATTERN.sub("", page.read_text()))]


def _split_commands(line):
    words = shlex.split(line, comments=True)
    return [list(part) for is_and, part in itertools.groupby(words, "&&".__eq__) if not is_and]


def _invoke_cli(arguments, variables):
    """Run `opscope ARGUMENTS` in this process, to avoid importing the frameworks again. Return its status, stdout and
    stderr.
    """
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as exit_stack:
        at_exit = contextlib.ExitStack()
        for patch in (
            mock.patch.dict(os.environ, variables),
            mock.patch.multiple(sys, argv=["opscope", *arguments], path=[*sys.path]),
            mock.patch.multiple(sys, stdin=io.StringIO(), stdout=stdout, stderr=stderr),
            mock.patch("opscope.cli.record.atexit", SimpleNamespace(register=at_exit.callback)),
            mock.patch("opscope.cli.debug.atexit", SimpleNamespace(register=at_exit.callback)),
        ):
            exit_stack.enter_context(patch)
        exit_stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        exit_stack.enter_context(at_exit)
        status = 0
        try:
            main()
        except SystemExit as exit_error:
            status = exit_error.code or 0
    return status, stdout.getvalue(), stderr.getvalue()


def run_shell_line(line):
    """Run `line` in the working directory and return its output. A command may report a finding, but must not fail."""
    if "opscope" not in shlex.split(line, comments=True):
        return subprocess.run(line, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout
    output = ""
    *leading_commands, last_command = _split_commands(line)
    for words in [*leading_commands, last_command]:
        start = words.index("opscope")
        variables, arguments = dict(word.split("=", 1) for word in words[:start]), words[start + 1 :]
        redirect_path = arguments[-1] if arguments[-2:-1] == [">"] else None
        status, stdout, stderr = _invoke_cli(arguments[:-2] if redirect_path else arguments, variables)
        if redirect_path:
            Path(redirect_path).write_text(stdout)
        output += stdout + stderr
        # `record` and `debug` exit with the script's status.
        allows_finding = words is last_command and arguments[0] not in ("record", "debug")
        assert status == 0 or (status == 1 and allows_finding), f"`{line}` exits with {status}:\n{output}"
    return output


def run_example(example, namespace=None):
    """Run `example` and check its output. `namespace` has the variables of the page's Python blocks."""
    if example.language == "python":
        exec(compile(example.source, "example.py", "exec"), namespace or {})
    elif example.language == "sh":
        output = run_shell_line(example.source)
        remaining_output = " ".join(output.split())
        for line in (" ".join(line.split()) for line in example.expected_output if line.strip() not in ("", "...")):
            assert line in remaining_output, (
                f"`{example.title}` does not print `{line}` in the documented order:\n{output}"
            )
            remaining_output = remaining_output.partition(line)[2]
    else:
        _DATA_DECODERS[example.language](example.source)


def validate_example(example):
    """Check, without running `example`, that the extras, commands, options, functions and keywords that it names
    exist.
    """
    if example.language == "python":
        for call in ast.walk(ast.parse(example.source)):
            if isinstance(call, ast.Call) and re.fullmatch(r"opscope\.\w+", ast.unparse(call.func)):
                signature = inspect.signature(getattr(opscope, call.func.attr))
                signature.bind(*call.args, **{keyword.arg: keyword.value for keyword in call.keywords})
    elif extras := re.match(r"pip install ['\"]\.\[(.*)\]['\"]", example.source):
        project = msgspec.toml.decode((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
        assert set(extras[1].split(",")) <= set(project["optional-dependencies"]), example.source
    else:
        for words in _split_commands(re.sub(r"[][]", "", example.source)):
            _parse_arguments(words[words.index("opscope") + 1 :])


def _parse_arguments(arguments):
    command_name, *rest = arguments
    command = CLI if command_name.startswith("-") else CLI.commands[command_name]
    context = command.context_class(command, **command.context_settings)
    values, _, _ = command.make_parser(context).parse_args(arguments if command is CLI else rest)
    program = values.get("program")  # `record` and `debug` treat an unknown option as the start of the program.
    assert not (isinstance(program, tuple) and program and re.match("-(?!m)", program[0])), arguments
