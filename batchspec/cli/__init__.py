"""The commands that `job=` and `command=` can run."""
