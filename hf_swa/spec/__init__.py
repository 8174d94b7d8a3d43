"""What is windowed, and how it is stored and shown. Nothing here imports torch."""
