"""From the command line, through Hydra, to a validated and frozen `JobConfig`."""
