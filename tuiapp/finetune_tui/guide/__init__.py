"""The wizard's questions one at a time, for where there is no full screen: a plain terminal, or a notebook cell."""
