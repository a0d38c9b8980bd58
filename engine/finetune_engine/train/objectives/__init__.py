"""What is learnt: each objective turns a micro-batch's log-probabilities into a loss. `base.py` is the interface."""
