"""An encoder run tries candidates from the cheapest up: heads on frozen features first, and then fine-tuning."""
