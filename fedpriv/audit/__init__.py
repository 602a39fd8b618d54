"""Empirical checks of the guarantee."""
