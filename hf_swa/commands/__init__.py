"""The commands. Nothing is imported here, so that the options can be read without loading PyTorch."""
