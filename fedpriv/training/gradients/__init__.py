"""Exact per-example clipping from one backward pass."""
