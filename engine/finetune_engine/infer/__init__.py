"""Using a trained model: chat and evaluation."""
