"""The training step, the loop around it, and a run from its settings to its scores."""
