"""Interactive debugger for a recorded program. `session` has the logic, and `command_prompt` the terminal."""
