"""Released paths of names that now live in `pipeline.runs`."""
