"""Using a trained model: chat, evaluation, prediction and the server."""
