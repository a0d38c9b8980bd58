"""The model layer, shared by training, inference and export: a model's files and facts, and how to load and run it."""
