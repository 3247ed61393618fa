"""Tests of `opscope debug`, run in a pseudo-terminal."""

import re
import sys

import pexpect
from support.run_helpers import write_script

PROGRAM = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = nn.Linear(3, 4), nn.Linear(4, 1)

        def forward(self, x, shift):
            hidden = self.encoder(x) * 0 + shift
            return self.head(hidden.log())

    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(6):
        net(torch.ones(2, 3), 4.5 - step).sum().backward()
        optimizer.step()
    print("the end")
"""


class DebuggerTerminal:
    def __init__(self, *arguments):
        self.child = pexpect.spawn(
            sys.executable, ["-m", "opscope", *map(str, arguments)], encoding="utf-8", timeout=90, dimensions=(50, 200)
        )
        self.initial_output = self.read_until_prompt()

    def read_until_prompt(self, prompt=r"\(opscope\) "):
        self.child.expect(prompt)
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r", "", self.child.before)

    def __call__(self, keys, **options):
        self.child.sendline(keys)
        return self.read_until_prompt(**options)

    def wait_for_exit(self):
        self.child.expect(pexpect.EOF)
        return self.child.wait()


def test_an_interactive_session_from_start_to_quit(tmp_path):
    terminal = DebuggerTerminal("debug", write_script(tmp_path, PROGRAM))
    assert "has not started" in terminal.initial_output
    assert "aten.addmm" in terminal("until in encoder type addmm")
    assert "aten.mul" in terminal("n")
    assert "aten.add:" in terminal("")  # An empty line repeats the last command.
    assert "[4.5 4.5]" in terminal("p out[0, :2]")
    assert "Step 1 has ended" in terminal("step 2")
    assert "program.py:11" in terminal("until add")
    assert "[2.5]" in terminal("print out[0, -1:]") and "[3.5]" in terminal("previous out[0, -1:]")
    assert "parameter head.weight" in terminal("print head.we\t")  # Tab completes a weight name.
    assert "parameter head.weight" in terminal("\x1b[A")  # The up arrow recalls the history.
    assert "parameter head.weight" in terminal("prev\t head.weight[0]")  # Tab completes a command.
    assert "its shape is [2, 4]" in terminal("p out[9]")
    assert "Nearest: out" in terminal("p oot")
    assert "^^^" in terminal("watch maz > 1")
    assert "1  max > 3 type add" in terminal("watch max > 3 type add")
    assert "step 1" in terminal("recheck")
    assert "No watchpoints" in terminal("unwatch 1")
    terminal("watch nan")
    stop_output = terminal("continue")
    assert "`nan` hit aten.log" in stop_output and "step 5" in stop_output
    assert "In forward" in terminal("python", prompt=">>> ")
    assert "(-0.5, 5)" in terminal("hidden[0, 0].item(), step", prompt=">>> ")
    terminal("exit()")
    assert "the end" in terminal("c")
    terminal.child.sendline("quit")
    assert terminal.wait_for_exit() == 0


def test_pause_opens_the_prompt_in_a_recording_and_quit_ends_the_program(tmp_path, out):
    terminal = DebuggerTerminal("record", "-o", out, "--watch", "nan then pause", write_script(tmp_path, PROGRAM))
    assert "aten.log" in terminal.initial_output
    assert "-0.5" in terminal("p in0")
    terminal.child.sendline("q")
    assert terminal.wait_for_exit() == 130
    assert "the end" not in terminal.child.before
