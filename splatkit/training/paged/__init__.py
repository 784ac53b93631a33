"""Setting up a run with --offload, and opening the model that it stores."""
