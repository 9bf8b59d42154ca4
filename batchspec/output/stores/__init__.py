"""Where an output folder lies: on a mounted filesystem, or in an S3 bucket."""
