"""The training engine. `run.train` works in-process; `python -m finetune_engine.train RUN` is what gets launched."""
