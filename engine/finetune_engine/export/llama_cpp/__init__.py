"""Writes what llama.cpp and Ollama read, and runs llama.cpp's own programs."""
