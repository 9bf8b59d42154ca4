"""The launchers, which start one process for each unfinished shard."""
