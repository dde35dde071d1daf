"""The run folder, on a disk or on S3."""
