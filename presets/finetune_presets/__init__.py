"""The data files that ship with finetune-tui. `finetune_engine.contract.presets` reads them."""
