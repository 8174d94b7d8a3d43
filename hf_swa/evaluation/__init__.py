"""Measuring what a pattern costs, and reporting it."""
