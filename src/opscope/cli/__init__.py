"""The `opscope` command line. Each command is a thin module that imports its dependencies only when it runs."""
