"""What `job=` can run. The commands join the data to the engine."""
