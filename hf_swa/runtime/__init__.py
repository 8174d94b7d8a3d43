"""Making `generate` fast and exact on a patched model."""
