"""What is on disk: runs, studies and their results. No torch."""
