"""One shard's run: it pins the settings, feeds rows to the engine and reports progress."""
