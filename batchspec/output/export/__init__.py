"""What `job=export` writes from a finished job."""
