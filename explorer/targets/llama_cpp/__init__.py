"""GGUF files for llama.cpp, from a language model of transformers."""
