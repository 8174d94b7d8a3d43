"""Choosing the full heads, and adapting the weights to the pattern."""
