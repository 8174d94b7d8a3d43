"""What a model's attention looks like, and its rotary positions."""
