"""One call of a patched model, from its masks to each layer's attention; prefill, decoding and streams."""
