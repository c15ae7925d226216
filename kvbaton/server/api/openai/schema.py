"""Declares the bodies of `/tokenize` and `/detokenize`."""

from typing import Self

from pydantic import Field, model_validator

from kvbaton.server.api.generation.conversation_schema import MAX_MESSAGES, ChatMessage, ConversationBody
from kvbaton.server.api.generation.field_table import CHANGES_PROMPT, refuse_unhonoured
from kvbaton.server.api.generation.schema import TokenId
from kvbaton.server.api.http.body import Body, List


class TokenizeRequest(ConversationBody):
    messages: List[ChatMessage] = Field([], max_length=MAX_MESSAGES)
    prompt: str | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _refuse_unhonoured(self) -> Self:
        """Clients count a whole request's tokens, so fields that change only the answer are welcome."""
        refuse_unhonoured(field for field in self.undeclared_fields() if field.path in CHANGES_PROMPT)
        return self


class DetokenizeRequest(Body):
    tokens: List[TokenId]
