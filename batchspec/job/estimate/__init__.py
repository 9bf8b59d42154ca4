"""Projects a job's cost from a short trial on a random sample of its input."""
