"""Runs, studies and their results on disk, and the devices that work on them. Only `devices` imports torch."""
