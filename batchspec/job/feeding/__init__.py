"""From the rows of a job's input to work for the engine."""
