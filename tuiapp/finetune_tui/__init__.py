"""The front ends of finetune-tui: the wizard and the commands."""
