"""Training. To follow a run, read `config`, `job`, `loop` and `checkpoints`, in that order."""
