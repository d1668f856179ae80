"""The HTTP server of `ramet serve`, which offers ramet's engine through the APIs of OpenAI and of vLLM.

Start with `app.py`, which lists the routes. Each handler gets the `ServedModel` of `served_model.py`.
"""
