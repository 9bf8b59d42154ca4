"""What `job=export` writes from a job's parts."""
