"""Benchmarks. As a regular package they come before the one that Opacus installs by this name."""
