"""How a run uses its devices. `base.Strategy` is the interface, and the others override what differs."""
