"""Everything behind finetune-tui's front ends. Its modules are internal: the stable interface is the command."""
