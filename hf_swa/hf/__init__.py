"""Everything that touches Transformers' or PEFT's internals: patching, saving, loading and registration."""
