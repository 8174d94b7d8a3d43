"""A file for each command, with its stage and its Python function. `convert.py` runs the stages in order.

Nothing is imported here, so that the options can be read without loading PyTorch.
"""
