"""The vLLM plugin. vLLM imports `plugin` through its entry point; nothing else in the package imports this folder."""
