"""Format the `opscope` command lines that reports suggest, such as the replay of a finding."""

import shlex

from opscope.store.op_and_tensor import Op
from opscope.store.run_reader import Run


def format_path_argument(path: object) -> str:
    """Return `path` as a command-line argument that cannot be parsed as an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def format_command(subcommand: str, *arguments: object) -> str:
    """Return the shell-quoted command line `opscope SUBCOMMAND ARGUMENTS...`."""
    return shlex.join(["opscope", subcommand, *map(str, arguments)])


def format_replay_command(run: Run | str, op: Op | None, *options: str) -> str | None:
    """Return the `opscope replay` command line for `op`.

    Return None for a weight, an input, an opaque region or an operator of a dump, which cannot be replayed, and for
    a run in a temporary directory, which may be deleted before the command is used.
    """
    if isinstance(run, Run) and run.temporary_directory:
        return None
    if op is None or op.id is None or (op.kind in ("load", "opaque") and not op.type.startswith("autograd.")):
        return None
    if op.type.startswith(("mindspore.", "msprobe.", "saved.")) or (isinstance(run, Run) and "dump" in run.metadata):
        return None
    is_lowest_rank = not isinstance(run, Run) or op.rank == run.ranks[0]
    rank_options = [] if is_lowest_rank else ["--rank", op.rank]
    return format_command(
        "replay", format_path_argument(run.path if isinstance(run, Run) else run), op.id, *rank_options, *options
    )
