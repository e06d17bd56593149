"""GGUF files of language models: what reading and writing them have in common, and the reader."""
