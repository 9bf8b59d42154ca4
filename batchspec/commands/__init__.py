"""What `job=` can run. The commands join the data to the engine.

`dispatch` picks one. To follow a job, start at `generate`: it opens the `job`, sets up its
`reading`, and runs the `pipeline`.
"""
