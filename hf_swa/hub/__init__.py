"""Checkpoints as files, on the Hub or in a folder: reading one, its card, export and publishing."""
