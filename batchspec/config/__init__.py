"""This package turns the command line and a job file into a validated, frozen `JobConfig`."""
