"""Sources, partitions and tokenising."""
