"""Arms, planning, launching here or on Slurm, and the report."""
