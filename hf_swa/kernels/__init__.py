"""Attention on tensors: the registered operators, and one file for each back end."""
