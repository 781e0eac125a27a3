"""Which added tokens a chat template marks turns and roles with. DeepSeek's, for one, are not declared special."""

import re

from triton_tally.preprocess.chat import Chat, Message
from triton_tally.preprocess.renderer import PROBE_TOOL, Tools, call_probe
from triton_tally.preprocess.template import ChatTemplate
from triton_tally.protocol.errors import InvalidRequest
from triton_tally.replies.table import FAMILIES, markers

_CHATS = ("user", "system user", "developer user", "user assistant user assistant")
_PROSE = re.compile(r".|(?:[^\W_]|\s)*")  # a vocabulary may be extended by single characters, words and white space

# Clients send a model's reasoning and calls back as text, so their markup keeps its tokens. Where reasoning has
# `framing` it is a message of its own, and its markup does end a turn.
_CALLS = "\0".join(markers(name, calls=True, reasoning=False) for name in FAMILIES)
_REASONING = "\0".join(f"{r.opening}\0{r.closing}" for f in FAMILIES.values() if (r := f.reasoning) and not r.framing)


class TurnMarkers:
    """They are what the template writes around the texts of sample chats."""

    def __init__(self, template: ChatTemplate) -> None:
        chats = [[{"role": role} for role in roles.split()] for roles in _CHATS]
        self._plain = "\0".join(_rendered(template, chat, []) for chat in chats)
        answered = [*call_probe(), *chats[-1][1:]]
        self._with_tools = "\0".join(_rendered(template, chat, [PROBE_TOOL]) for chat in (call_probe(), answered))

    def includes(self, token: str) -> bool:
        is_written = token in self._plain or (token in self._with_tools and token not in _CALLS)
        return is_written and token not in _REASONING and not _PROSE.fullmatch(token)


def _rendered(template: ChatTemplate, messages: list[Message], tools: Tools) -> str:
    try:
        return template.render(Chat([message | {"content": "a"} for message in messages], tools, {}))
    except InvalidRequest:  # a client's chat of that form is refused too
        return ""
