"""One module for each screen. A screen composes widgets and forwards intent; the engine decides."""
