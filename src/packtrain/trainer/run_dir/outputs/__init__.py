"""Where a run's files are kept: a folder, or a prefix on S3."""
