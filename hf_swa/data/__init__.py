"""Text and synthetic retrieval tasks for calibration, training and evaluation."""
