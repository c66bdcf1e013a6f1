"""The plug-in for vLLM. Only `plugin` can be imported without a supported release of it."""
