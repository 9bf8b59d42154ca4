"""What every other package shares: errors, options, sampling settings, results and checkpoints."""
