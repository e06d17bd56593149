"""The tokenizer, image processor and feature extractor that transformers reads from a folder.

transformers takes seconds to import, so it is imported only once one of them is used. No code from
the folder is run.
"""
