"""Encoders, which read a whole text and give it labels or a number through a linear head."""
