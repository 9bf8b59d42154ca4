"""The Hydra config tree, installed as `batchspec_conf`."""
