"""How a run uses its devices. `base.Strategy` is the interface, and the other strategies override what differs."""
