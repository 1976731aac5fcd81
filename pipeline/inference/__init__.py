"""Running a trained model, for every stage: opening it, its depths and exits, and its loss on held-out data."""
