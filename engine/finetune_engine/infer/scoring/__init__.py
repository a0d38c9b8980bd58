"""The scores of each task, and the paired test that turns two models' scores into a verdict."""
