"""The data files that ship with finetune-tui. `finetune_engine.presets` reads them."""
