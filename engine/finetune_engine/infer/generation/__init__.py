"""The generation engine under chat, `eval`, `predict` and `serve`.

A `Request` chooses its own tokens from the logits. An `Engine` computes the logits of many requests at once.
"""
