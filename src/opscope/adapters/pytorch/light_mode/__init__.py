"""Light mode: check only the loss, gradients and parameters, and rerun a failing step with full recording."""
