"""The framework-independent recorder: options, operator selection, ids, dataflow tracking and watchpoint actions."""
