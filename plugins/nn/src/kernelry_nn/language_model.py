"""A model with its tokeniser."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kernelry_nn.errors import TextError
from kernelry_nn.text.plain_chat import plain_chat_tokens
from kernelry_nn.text.pretrained import PretrainedTokenizer
from kernelry_nn.text.tokenization import Tokenizer


class LanguageModel(NamedTuple):
    """A `GPT` or a `Decoder` with its tokeniser. `chat` says that it holds conversations."""

    gpt: Any
    tokenizer: Tokenizer
    chat: bool = False

    @property
    def model(self) -> Any:
        """The `GPT` or the `Decoder`."""
        return self.gpt

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The tokens that end a text or a reply."""
        if isinstance(self.tokenizer, PretrainedTokenizer):
            return self.tokenizer.stop_tokens
        end = self.tokenizer.end_token
        return frozenset(() if end is None else [end])

    def encode_prompt(self, text: str) -> list[int]:
        """The tokens of a text to go on from. An empty one is the end of another text."""
        if isinstance(self.tokenizer, PretrainedTokenizer):
            tokens = self.tokenizer.encode_prompt(text)
        else:
            tokens = self.tokenizer.encode(text).tolist()
        end = self.tokenizer.end_token
        return tokens if tokens or end is None else [end]

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], *, reply: bool = True, **variables: Any
    ) -> list[int]:
        """The tokens of messages that each have a `role` and a `content`.

        With `reply` they end where the assistant's next turn begins. The template also gets
        `variables`, such as `tools`. Raises `TextError` if there is none, or if it refuses.
        """
        if not self.chat:
            raise TextError("this model has no chat template; give it plain text to go on from")
        if isinstance(self.tokenizer, PretrainedTokenizer) and self.tokenizer.conventions.template:
            return self.tokenizer.encode_chat(messages, reply=reply, **variables)
        if variables:
            raise TextError(f"this model's conversations have no {', '.join(variables)}")
        return plain_chat_tokens(messages, self.tokenizer, reply)
