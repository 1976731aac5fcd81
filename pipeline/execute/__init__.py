"""Starting work here or on Slurm, and the doctor. Importing this loads no torch."""
