"""Pure functions from a box, a model and data to a spec that fits, and to the config that launches it."""
