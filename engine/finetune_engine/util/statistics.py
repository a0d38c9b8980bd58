"""This module holds the constant that the engine's significance tests share."""

Z_95 = 1.96
"""A normal variable lies within this many standard deviations of its mean 95% of the time."""
