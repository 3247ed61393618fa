"""The debugger's command prompt."""

import cmd
import code
import contextlib
import readline
import rlcompleter
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from rich.console import Console

from opscope.debugger.session import Session
from opscope.errors import OpscopeError, UsageError
from opscope.recording.recorder import Recorder
from opscope.report import formatters
from opscope.report.run_operator_query_reports import render_operator_details
from opscope.report.watch import format_watchpoint_hit_lines
from opscope.store.hit_and_summary_events import Hit
from opscope.text.warnings_and_progress import escape_control_characters, print_warning
from opscope.watchpoints.rule_keywords_and_types import (
    ACTIONS,
    HARMFUL_NAN,
    MEASURE_ARGUMENT_COUNTS,
    PHASES,
    PRESETS,
    RAISES,
    ROLES,
)

_COMMAND_ALIASES = {"n": "next", "s": "step", "c": "continue", "u": "until", "p": "print", "w": "watch", "q": "quit"}
_RULE_KEYWORDS = (*MEASURE_ARGUMENT_COUNTS, *PRESETS, HARMFUL_NAN, RAISES, *ROLES, *PHASES, *ACTIONS, "then", "during")
_QUIT_EXIT_STATUS = 130
_EXIT_FUNCTIONS = dict.fromkeys(("exit", "quit"), sys.exit)  # The built-in `exit` and `quit` close standard input.


def _parse_positive_count(text: str, default: int | None = 1) -> int:
    if not (text.isdecimal() and len(text) < 19 and int(text) > 0) and (text or default is None):
        raise UsageError(f"expected a positive integer, got {text!r}")
    return int(text or default or 0)


def _print_escaped_lines(*lines: object) -> None:
    print(*map(escape_control_characters, lines), sep="\n", flush=True)


class DebuggerPrompt(cmd.Cmd):
    prompt = "(opscope) "

    def __init__(self) -> None:
        super().__init__()
        self.session: Session

    def run_debugger_command_loop(self, session: Session) -> None:
        """Read and execute commands until one of them resumes the program."""
        self.session = session
        self.do_where("")
        delimiters = readline.get_completer_delims()
        readline.set_completer_delims(" ,")
        try:
            while True:
                with contextlib.suppress(KeyboardInterrupt):
                    return self.cmdloop()
                print()
        finally:
            readline.set_completer_delims(delimiters)

    def precmd(self, line: str) -> str:
        command, space, arguments = line.strip().partition(" ")
        return _COMMAND_ALIASES.get(command, command) + space + arguments

    def onecmd(self, line: str) -> bool:
        try:
            return super().onecmd(line)
        except OpscopeError as error:
            _print_escaped_lines(*f"error: {error}".splitlines())
            return False

    def default(self, line: str) -> None:
        raise UsageError(f"{line.split()[0]!r} is not a command. `help` lists the commands, and `python` runs Python.")

    def _filter_completions_by_prefix(self, prefix: str, names: Iterable[str | None]) -> list[str]:
        return sorted({name for name in names if name and name.startswith(prefix) and name.isprintable()})

    def _iter_module_type_and_node_names(self) -> Iterator[str | None]:
        """Return the distinct module paths, operator types and node names of the run."""
        ops = self.session.run.read_table("ops", ["module", "type", "name"])
        return (name for column in ops.columns for name in column.unique().to_pylist())

    def do_where(self, _: str) -> None:
        """where: show where the program is stopped."""
        stop = self.session.stop
        if stop.unmatched_target:
            _print_escaped_lines(f"No operator matched {stop.unmatched_target!r}.")
        if stop.hit:
            _print_escaped_lines(stop.hit)
        if stop.op is not None and (op := self.session.run.find_op(stop.op)):
            _print_escaped_lines(
                f"{op.type}: {formatters.format_operator_location(op)}",
                *(
                    f"  {'called from ' if index else ''}{formatters.shorten_path(file)}:{line}  {source or ''}"
                    for index, (file, line, source) in enumerate(formatters.list_source_frames(op))
                ),
            )
            _print_escaped_lines(
                *(
                    f"  {formatters.render_tensor_statistics_line(tensor, f'out{slot}')}"
                    for slot, tensor in enumerate(op.outputs[:4])
                )
            )
        elif not stop.hit:
            messages = {
                "start": "The program has not started. `help` lists the commands.",
                "end": "The program has ended.",
            }
            _print_escaped_lines(messages.get(stop.reason, f"Step {stop.step} has ended."))

    def do_next(self, text: str) -> bool:
        """next [N]: run one operator, or N. Short: n."""
        self.session.stop_after_operators(_parse_positive_count(text))
        return True

    def do_step(self, text: str) -> bool:
        """step [N]: run to the end of this step, or of N steps. Short: s."""
        self.session.stop_after_steps(_parse_positive_count(text))
        return True

    def do_until(self, text: str) -> bool:
        """until ID | MODULE | TYPE | in MODULE type TYPE during PHASE: run until such an operator has run. Short: u."""
        self.session.run_until(text)
        return True

    def complete_until(self, text: str, *_: Any) -> list[str]:
        return self._filter_completions_by_prefix(text, self._iter_module_type_and_node_names())

    def do_continue(self, _: str) -> bool:
        """continue: run until a watchpoint hits. Short: c."""
        return True

    def do_show(self, text: str) -> None:
        """show [ID]: this operator, or another, with its arguments and tensors."""
        op = self.session.get_operator(0 if text == "0" else _parse_positive_count(text) if text else None)
        print(formatters.render_to_string(render_operator_details(op, True), Console(highlight=False)))

    def do_print(self, text: str, previous: bool = False) -> None:
        """print [TENSOR][SLICE]: out, in0, an argument's name, 57:out, fc.weight or fc.weight.grad. Short: p."""
        tensor, values = self.session.read_elements(text, previous)
        _print_escaped_lines(formatters.render_tensor_statistics_line(tensor, full=True))
        print(np.array2string(values, threshold=400, precision=6, max_line_width=120))

    def do_previous(self, text: str) -> None:
        """previous [TENSOR][SLICE]: as print, for the same tensor in the step before."""
        self.do_print(text, previous=True)

    def complete_print(self, text: str, *_: Any) -> list[str]:
        return self._filter_completions_by_prefix(text, self.session.list_tensor_names())

    complete_previous = complete_p = complete_print

    def do_watch(self, text: str) -> None:
        """watch [RULE]: add a watchpoint, such as `max > 1e4 in blocks.*`, and list them all. Short: w."""
        if text:
            self.session.add_rule(text)
        _print_escaped_lines(
            *(f"{rule_number}  {rule}" for rule_number, rule in enumerate(self.session.rules, 1))
            if self.session.rules
            else ["No watchpoints."]
        )

    def complete_watch(self, text: str, *_: Any) -> list[str]:
        return self._filter_completions_by_prefix(text, (*_RULE_KEYWORDS, *self._iter_module_type_and_node_names()))

    def do_unwatch(self, text: str) -> None:
        """unwatch N: remove watchpoint N."""
        self.session.remove_rule(_parse_positive_count(text, None))
        self.do_watch("")

    def do_recheck(self, _: str) -> None:
        """recheck: apply the watchpoints to this step and the one before."""
        result = self.session.apply_rules_to_recorded_steps()
        _print_escaped_lines(*format_watchpoint_hit_lines(result.hits), *result.notes)

    def do_hits(self, _: str) -> None:
        """hits: list the watchpoint hits so far."""
        _print_escaped_lines(*format_watchpoint_hit_lines(self.session.hits))

    def do_python(self, _: str) -> None:
        """python: a Python prompt with the variables of your innermost frame. Ctrl-D returns."""
        frame = self.session.stop.frame
        if frame is None:
            raise UsageError("none of the program's own code is running")
        names, completer = _EXIT_FUNCTIONS | frame.f_globals | dict(frame.f_locals), readline.get_completer()
        readline.set_completer(rlcompleter.Completer(names).complete)
        try:
            code.interact(
                escape_control_characters(
                    f"In {frame.f_code.co_name}, {formatters.shorten_path(frame.f_code.co_filename)}:{frame.f_lineno}"
                ),
                local=names,
                exitmsg="",
            )
        except SystemExit:
            return
        finally:
            readline.set_completer(completer)

    def do_quit(self, _: str) -> bool:
        """quit: end the program. Short: q."""
        if self.session.stop.reason == "end":
            return True
        self.session.is_quitting = True
        sys.exit(_QUIT_EXIT_STATUS)

    def do_EOF(self, _: str) -> bool:
        """Ctrl-D: let the program run to its end, with no more stops."""
        print()
        self.session.is_quitting = True
        return True


def pause_at_hit(recorder: Recorder, hit: Hit) -> None:
    """Open the prompt at `hit` in a recording that was started without the debugger.

    If standard input is not a terminal, only print a warning, so that an unattended job does not block forever.
    """
    if sys.stdin and sys.stdin.isatty():
        Session(recorder, DebuggerPrompt().run_debugger_command_loop).pause_debugger_at_hit(hit)
    else:
        print_warning(f"{hit} Not pausing, because standard input is not a terminal.")
