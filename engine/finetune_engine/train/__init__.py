"""The training engine. Read `trainer.py` first. A launch runs `python -m finetune_engine.train RUN DEVICE_KIND`."""
