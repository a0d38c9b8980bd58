"""Finding, describing and loading base models, the same way for training and for chat."""
