"""The watchpoint rule language, and the engine that evaluates rules on live and stored runs."""
