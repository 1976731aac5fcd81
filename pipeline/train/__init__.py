"""Training. `worker` is what each rank runs, and `loop` is the place to start reading."""
