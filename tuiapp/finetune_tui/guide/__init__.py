"""The guide asks the wizard's questions one at a time, in a plain terminal or a notebook cell."""
