"""The Ray Grid, its workers and the recipes."""
