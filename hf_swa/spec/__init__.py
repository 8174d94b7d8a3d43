"""What is windowed, and what that costs in bytes, and how it is stored. Nothing here imports torch."""
