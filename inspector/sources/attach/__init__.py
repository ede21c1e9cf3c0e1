"""The event streams of running servers: vLLM, SGLang and `serve`."""
