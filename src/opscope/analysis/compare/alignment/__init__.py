"""Match each operator and value of one run with its counterpart in the other run."""
