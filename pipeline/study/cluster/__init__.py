"""Running stages as Slurm jobs. Importing this loads no torch."""
