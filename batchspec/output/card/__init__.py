"""The dataset card, README.md, of an output folder."""
