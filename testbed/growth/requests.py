"""A request to each route that has every kind of part. All are valid as they stand."""

from testbed.costly_requests import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TOKENIZE, Json

_WORD = {"type": "string", "description": "A word."}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "enum": ["Oslo"]},
        "near": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": ["null"]}]},
        "days": {"type": "array", "items": {"type": "integer"}},
    },
    "required": ["port"],
    "$defs": {"place": {"type": "object", "properties": {"town": _WORD}}},
}
_SCHEMA = {
    "type": "object",
    "properties": {
        "pet": {"oneOf": [{"$ref": "#/$defs/cat"}, {"type": "object", "properties": {"kind": {"const": "dog"}}}]},
        "set": {"type": "array", "uniqueItems": True, "items": {"enum": ["a"]}},
        "day": {"anyOf": [{"type": "string", "format": "date"}, {"$ref": "#word"}]},
        "map": {"type": "object", "propertyNames": {"enum": ["a"]}},
    },
    "patternProperties": {"^x[ab]$": {"allOf": [{"type": "string", "pattern": "^(?!a)b"}]}},
    "required": ["pet"],
    "$defs": {
        "cat": {"type": "object", "properties": {"kind": {"enum": ["cat"]}}},
        "word": {"$anchor": "word", "type": "string"},
    },
}
_FUNCTION = {"name": "tide", "description": "The tides.", "parameters": _PARAMETERS, "strict": True}
_ARGUMENTS = {"port": "Oslo", "near": {"town": ["Moss"]}}
_TEXT = {"type": "text", "text": "High tide?"}
_CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [_TEXT]},
        {
            "role": "assistant",
            "content": "Wait.",
            "reasoning": "I ask.",
            "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "tide", "arguments": _ARGUMENTS}},
                {"id": "b", "type": "custom", "custom": {"name": "note", "input": "Oslo"}},
            ],
        },
        {"role": "tool", "tool_call_id": "a", "content": "Noon."},
        {"role": "developer", "content": "Go on."},
    ],
    "tools": [{"type": "function", "function": _FUNCTION}, {"type": "custom", "custom": {"name": "note"}}],
    "chat_template_kwargs": {"greeting": "Hi"},
}
_SAMPLING = {"stop": ["end"], "logit_bias": {"5": 1}, "stop_token_ids": [6], "allowed_token_ids": [7], "user": "ann"}
_ALLOWED = {"mode": "required", "tools": [{"type": "function", "function": {"name": "tide"}}]}
_ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "High tide?"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "I ask. " * 50}]},
    {"role": "assistant", "content": "Wait."},
    {"type": "function_call", "call_id": "a", "namespace": "sea", "name": "tide", "arguments": '{"port": "Oslo"}'},
    {"type": "function_call_output", "call_id": "a", "output": "Noon."},
    {"type": "additional_tools", "tools": [{"type": "function", "name": "wind"}]},
]
_GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "a+"}
_DOCUMENT = {"type": "document", "title": "Tides", "source": {"type": "text", "data": "Noon."}}
_BLOCKS = [
    {"type": "thinking", "thinking": "I ask."},
    {"type": "tool_use", "id": "a", "name": "tide", "input": _ARGUMENTS},
]

REQUESTS: dict[str, tuple[str, Json]] = {
    "chat": (CHAT, _CHAT | {"tool_choice": {"type": "allowed_tools", "allowed_tools": _ALLOWED}}),
    "schema": (COMPLETIONS, {"prompt": ["Say"], "structured_outputs": {"json": _SCHEMA}}),
    "choices": (COMPLETIONS, {"prompt": [[5]], "guided_choice": ["yes"], "cache_salt": "a"} | _SAMPLING),
    "grammar": (COMPLETIONS, {"prompt": "Say", "guided_grammar": 'root ::= "a" [b-d]+ '}),
    "regex": (COMPLETIONS, {"prompt": [5], "guided_regex": "a+"}),
    "responses": (
        RESPONSES,
        {
            "instructions": "Be brief.",
            "input": _ITEMS,
            "tools": [
                {
                    "type": "namespace",
                    "name": "sea",
                    "description": "Salt.",
                    "tools": [{"type": "function", "name": "tide"}],
                },
                {"type": "custom", "name": "note", "format": _GRAMMAR},
            ],
            "text": {"format": {"type": "json_schema", "schema": {"properties": {"word": _WORD}}}},
            "include": ["a"],
            "metadata": {"a": "b"},
        },
    ),
    "messages": (
        MESSAGES,
        {
            "max_tokens": 1,
            "system": [_TEXT],
            "messages": [
                {"role": "user", "content": [_DOCUMENT]},
                {"role": "assistant", "content": _BLOCKS},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [_TEXT]}]},
            ],
            "tools": [{"name": "tide", "description": "The tides.", "input_schema": {"properties": {"port": _WORD}}}],
            "tool_choice": {"type": "any"},
            "stop_sequences": ["end"],
        },
    ),
    "tokenize": (TOKENIZE, {"prompt": "High tide?", "return_token_strs": True}),
    "detokenize": ("/detokenize", {"tokens": [5]}),
}
