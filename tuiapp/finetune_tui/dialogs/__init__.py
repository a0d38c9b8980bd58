"""Modal screens, which ask one thing or show one thing on top of the screen that opened them."""
