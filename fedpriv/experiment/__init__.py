"""The validated settings of a job."""
