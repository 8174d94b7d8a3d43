"""Saving and loading patched models."""
