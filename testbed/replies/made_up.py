"""Chat templates of syntaxes that no model has, each from a seed. They share no code with Tally's own writer."""

import json
import random

_WORDS = (
    "act",
    "use",
    "run",
    "fn",
    "ask",
    "job",
    "slot",
    "item",
    "key",
    "name",
    "plan",
    "muse",
    "deed",
    "step",
    "part",
)
_BRACKETS = (
    *(("<{}>", "</{}>"), ("<x:{}>", "</x:{}>"), ("<|{}|>", "<|{}_end|>")),
    *(("[{}_TAG]", "[/{}_TAG]"), ("«{}»", "«/{}»"), ("@@{}@@", "@@end {}@@")),
)
_NAME, _KEY, _JSON = "{{ call.function.name }}", "{{ key }}", "{{ call.function.arguments | tojson }}"
_BARE = "{{ value if value is string else value | tojson }}"


class _Maker:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._words = self._random.sample(_WORDS, len(_WORDS))
        self._brackets = self._random.choice(_BRACKETS)
        self._gap = self._random.choice(["", "\n"])

    def template(self) -> str:
        pick, gap = self._random.choice, self._gap
        thinks, thought = self._tags()
        styles = self._object, self._object_list, self._name_and_json, self._tagged, self._tagged, self._literals
        opening, call, separator, closing = pick(styles)()
        calls = f"{opening}{{% for call in m.tool_calls %}}{call}{{% if not loop.last %}}{separator}{{% endif %}}"
        block = gap.join([thinks, "{{ m.reasoning_content }}", thought, ""])
        block = f"{{% if m.reasoning_content %}}{block}{{% endif %}}"
        source = (
            "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.role }}\n"
            f"{block}{{{{ m.content or '' }}}}{{% if m.tool_calls %}}{calls}{{% endfor %}}{closing}{{% endif %}}"
            "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n"
            f"{pick(['', thinks + gap])}{{% endif %}}"
        )
        return source.replace("\n", "{{ '\\n' }}")  # Jinja drops a line break after a block

    # Each style gives what stands before the calls, a call, what separates two, and what follows them.

    def _object(self) -> tuple[str, str, str, str]:
        opening, closing = self._tags()
        return self._wrapped(f"{opening}{self._gap}{self._members()}{self._gap}{closing}")

    def _object_list(self) -> tuple[str, str, str, str]:
        opening, closing = self._tags()
        return f"{opening}[{self._gap}", self._members(), f",{self._gap or ' '}", f"{self._gap}]{closing}"

    def _name_and_json(self) -> tuple[str, str, str, str]:
        (opening, closing), (middle, _) = self._tags(), self._tags()
        name = self._random.choice([_NAME, _NAME + ":{{ loop.index0 }}", "{{ call.id }} " + _NAME])
        before, after = self._random.choice([(middle, ""), ("\n", ""), ("\n```json\n", "\n```")])
        return self._wrapped(f"{opening}{name}{before}{_JSON}{after}{closing}")

    def _tagged(self) -> tuple[str, str, str, str]:
        pick, gap = self._random.choice, self._gap
        (head, tail), (opening, closing) = self._naming(_NAME), self._naming(_KEY)
        value = pick([_BARE, _BARE, f"\n{_BARE}\n", "{{ value | tojson }}"])
        return self._wrapped(f"{head}{gap}{_each(opening + value + closing + gap)}{tail}")

    def _literals(self) -> tuple[str, str, str, str]:
        pick, (opening, closing) = self._random.choice, self._tags()
        left, right = pick([("(", ")"), ("{{ '{' }}", "}"), ("[", "]")])
        arguments = _each(_KEY + pick(["=", ": ", " = "]) + "{{ value | tojson }}", pick([", ", ",", "; "]))
        return self._wrapped(f"{opening}{_NAME}{left}{arguments}{right}{closing}")

    def _members(self) -> str:
        name, arguments = self._random.choice([("name", "arguments"), ("tool", "input"), ("tool_name", "args")])
        members = [f'"{name}": "{_NAME}"', f'"{arguments}": {_JSON}'][:: self._random.choice([1, 1, -1])]
        if call_id := self._random.choice(["", "", "{{ call.id }}", "{{ loop.index }}"]):
            members.insert(self._random.choice([0, 2]), f'"id": "{call_id}"')
        return "{{ '{' }}" + ", ".join(members) + "{{ '}' }}"

    def _naming(self, name: str) -> tuple[str, str]:
        """Tags around something that has a name."""
        word, (opening, closing), (middle, _) = self._words.pop(), self._tags(), self._tags()
        in_tag = [(f"<{word} id={json.dumps(name)}>", f"</{word}>"), (f"<{word}={name}>", f"</{word}>")]
        return self._random.choice([*in_tag, (f"{opening}{name}{middle}", closing), (f"<{name}>", f"</{name}>")])

    def _wrapped(self, call: str) -> tuple[str, str, str, str]:
        opening, closing = self._tags()
        if call.startswith("<{{") or self._random.random() < 0.5:
            return opening + self._gap, call, self._gap, self._gap + closing
        return "", call, self._gap, ""

    def _tags(self) -> tuple[str, str]:
        word = self._words.pop()
        opening, closing = (form.format(word.upper() if "[" in form else word) for form in self._brackets)
        return opening, closing


def _each(argument: str, separator: str = "") -> str:
    between = f"{{% if not loop.last %}}{separator}{{% endif %}}"
    return f"{{% for key, value in call.function.arguments.items() %}}{argument}{between}{{% endfor %}}"


def made_up_template(seed: int) -> str:
    return _Maker(seed).template()
