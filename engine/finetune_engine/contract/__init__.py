"""What the engine and the front ends agree on: the spec, events, errors, reports and the run folder."""
