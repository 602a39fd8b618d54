"""The run folder, progress and the report."""
