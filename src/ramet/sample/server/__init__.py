"""`ramet serve`: the embedded engine behind HTTP, speaking the protocols of OpenAI and of vLLM."""
