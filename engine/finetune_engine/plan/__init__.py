"""The planner turns a machine, a model and data into a spec that fits. It imports no torch and loads no weights."""
