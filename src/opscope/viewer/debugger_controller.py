"""Control a debugger session from the viewer. Commands arrive on server threads and run on the program's thread."""

import sys
import threading
from concurrent.futures import Future
from queue import SimpleQueue

from opscope.debugger.session import Session
from opscope.errors import OpscopeError, UsageError
from opscope.report.watch import format_watchpoint_hit_lines
from opscope.viewer.api.query_parameters import QueryParameters
from opscope.viewer.api.serializers import JsonObject

_QUIT_EXIT_STATUS = 130
_RESUMING_COMMANDS = ("next", "step", "until", "continue", "quit")


class WebDebuggerController:
    session: Session

    def __init__(self) -> None:
        self._commands: SimpleQueue[tuple[str, str, Future[list[str]]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._is_stopped = False
        self._stop_count = 0

    def get_state(self) -> JsonObject:
        stop = self.session.stop
        stop_details = {
            "reason": stop.reason,
            "step": stop.step,
            "op": stop.op,
            "hit": stop.hit and str(stop.hit),
            "missed": stop.unmatched_target,
        }
        return {
            "stops": self._stop_count,
            "stop": stop_details if self._is_stopped else None,
            "rules": list(map(str, self.session.rules)),
        }

    def send_command(self, command: str, argument: str) -> list[str]:
        """Run `command` on the program's thread, and return its output lines."""
        with self._lock:
            if command == "pause":
                self.session.stop_after_operators(not self._is_stopped)
                return []
            if not self._is_stopped:
                raise UsageError("the program is running. Pause it first.")
            future: Future[list[str]] = Future()
            self._commands.put((command, argument, future))
            return future.result()

    def _execute_command(self, command: str, argument: str) -> list[str]:
        session, parse_count = self.session, lambda: QueryParameters({"count": argument}).get_integer("count")
        if command == "recheck":
            result = session.apply_rules_to_recorded_steps()
            return [*format_watchpoint_hit_lines(result.hits), *result.notes]
        actions = {
            "next": lambda: session.stop_after_operators(parse_count() or 1),
            "step": lambda: session.stop_after_steps(parse_count() or 1),
            "until": lambda: session.run_until(argument.strip()),
            "watch": lambda: session.add_rule(argument),
            "unwatch": lambda: session.remove_rule(parse_count() or 0),
            "continue": session.clear_stop_conditions,
            "quit": session.clear_stop_conditions,
        }
        if command not in actions:
            raise UsageError(f"{command[:40]!r} is not a command")
        actions[command]()
        return []

    def run_debugger_command_loop(self, session: Session) -> None:
        """Execute queued commands until one of them resumes the program."""
        session.run  # noqa: B018  # Flushes the run, so that the page can read it.
        self._stop_count, self._is_stopped = self._stop_count + 1, True
        while self._is_stopped:
            command, argument, future = self._commands.get()
            try:
                if session.stop.reason == "end" and command in _RESUMING_COMMANDS[:-1]:
                    raise UsageError("the program has ended")
                output_lines = self._execute_command(command, argument)
            except OpscopeError as error:
                future.set_exception(error)
                continue
            self._is_stopped = command not in _RESUMING_COMMANDS
            future.set_result(output_lines)
        if command == "quit" and session.stop.reason != "end":
            session.is_quitting = True
            sys.exit(_QUIT_EXIT_STATUS)
