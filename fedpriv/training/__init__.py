"""Tasks, models, per-example gradients, optimizers and the local loop."""
