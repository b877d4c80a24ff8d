"""An HTTP server that offers a language model through OpenAI's API: `kernelry serve`."""

__all__: list[str] = []
