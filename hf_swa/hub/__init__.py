"""The model card, export and publishing."""
