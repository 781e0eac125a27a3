"""Schemas as pydantic generates them, and as zod writes them."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import uuid
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, create_model


class Colour(str, enum.Enum):
    red = "red"
    green = "green"
    blue = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    name: str = ""
    kind: Literal["dog", "puppy"] = "dog"


class Fish(BaseModel):
    kind: Literal["fish"]


class Tree(BaseModel):
    model_config = ConfigDict(extra="forbid")
    label: str
    children: list["Tree"] = []


class Keywords(BaseModel):
    """Its fields are named like JSON Schema's keywords."""

    format: str = "path"
    pattern: dict[str, Any] = {"uniqueItems": True}
    uniqueItems: bool
    properties: Literal["not", "oneOf"]


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Negation(BaseModel):
    kind: Literal["not"] = "not"
    of: Annotated["Leaf | Negation", Field(discriminator="kind")]


Pet = Annotated[Cat | Dog | Fish, Field(discriminator="kind")]
TYPES = {
    "set of an enum": set[Colour],
    "set of literals, bounded": Annotated[set[Literal["a", "b", "c", "d"]], Field(min_length=2, max_length=3)],
    "set of eight literals": frozenset[Literal[tuple("abcdefgh")]],
    "set of booleans": set[bool],
    "set of small integers": set[Annotated[int, Field(ge=1, lt=6)]],
    "optional set": set[Colour] | None,
    "set of one": Annotated[set[str], Field(max_length=1)],
    "dict": dict[str, int],
    "dict, not empty": Annotated[dict[str, int], Field(min_length=1, max_length=3)],
    "dict by enum": dict[Colour, float],
    "dict by literal": dict[Literal["x", "y"], list[int]],
    "dict by uuid": dict[uuid.UUID, bool],
    "dict by date": dict[datetime.date, int],
    "dict by short key": dict[Annotated[str, StringConstraints(min_length=2, max_length=4)], int],
    "dict by pattern": dict[Annotated[str, StringConstraints(pattern="^k[0-9]+$")], int],
    "uuid": uuid.UUID,
    "uuid1": pydantic.UUID1,
    "uuid4": pydantic.UUID4,
    "path": pathlib.Path,
    "bytes": bytes,
    "secret": pydantic.SecretStr,
    "url": pydantic.AnyUrl,
    "http url": pydantic.HttpUrl,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "date": datetime.date,
    "time": datetime.time,
    "datetime": datetime.datetime,
    "decimal": decimal.Decimal,
    "money": Annotated[decimal.Decimal, Field(max_digits=6, decimal_places=2)],
    "timedelta": datetime.timedelta,
    "tagged union": Pet,
    "list of tagged unions": list[Pet],
    "recursive tagged union": Negation,
    "plain union": Cat | Dog | int | None,
    "tree": Tree,
    "keywords": Keywords,
    "tuple": tuple[int, str, bool],
    "probability": Annotated[float, Field(ge=0, le=1)],
    "positive": pydantic.PositiveFloat,
    "open range": Annotated[float, Field(gt=-1.5, lt=2.25)],
    "multiple": Annotated[int, Field(multiple_of=5, ge=-20, le=100)],
    "short text": Annotated[str, Field(min_length=2, max_length=5)],
    "anything": Any,
}
MODELS = {name: create_model("Answer", value=(kind, ...)) for name, kind in TYPES.items()}
# Their schemas say less than pydantic checks.
LOOSER_THAN_THEIR_MODEL = {"decimal", "money", "timedelta", "dict by pattern", "url", "http url"}


def text(**keywords):
    return {"type": "string", **keywords}


def record(keys, values, **keywords):
    return {"type": "object", "propertyNames": keys, "additionalProperties": values, **keywords}


def strict(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


NUMBER = {"type": "number"}
SAFE_INTEGER = {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}
WRITTEN = {
    "record": record(text(), NUMBER),
    "record by enum": record(text(enum=["a", "b"]), SAFE_INTEGER, required=["a", "b"]),
    "record by pattern": record(text(pattern="^[a-z]{2}-[A-Z]{2}$"), text()),
    "record by a union": record({"anyOf": [text(const="a"), text(const="b")]}, NUMBER),
    "record beside a declared key": record(text(pattern="^[a-z]+$"), NUMBER, properties={"id": text(), "X": NUMBER}),
    "email": text(format="email", pattern=r"^(?!\.)(?!.*\.\.)[a-z0-9_.]*[a-z0-9]@([a-z0-9]+\.)+[a-z]{2,}$"),
    "email, by format": text(format="email"),
    "hostname": text(format="hostname"),
    "password": text(pattern=r"^(?=.*[A-Z])(?=.*\d)(?!.*\s).{8,12}$"),
    "name with a length": text(pattern=r"^(?=.{3,6}$)[a-z]+(?:-[a-z]+)*$"),
    "no reserved prefix": text(pattern=r"^(?!ab|b)[abc]{1,4}$"),
    "no reserved word": text(pattern=r"^(?!ab$)[ab]{1,3}$"),
    "not blank": text(pattern=r"^(?!\s*$)[ a]{0,3}$"),
    "starts with": text(format="starts_with", pattern="^id_.*"),
    "nanoid": text(format="nanoid", pattern="^[a-zA-Z0-9_-]{21}$"),
    "base64": text(format="base64", contentEncoding="base64", pattern="^$|^(?:[0-9a-zA-Z+/]{4})*$"),
    "uuid with a pattern": text(format="uuid", pattern="^[0-9a-f]{8}-[0-9a-f]{4}-4.*$"),
    "either end": text(pattern="^a|b$", maxLength=4),
    "int32": {"type": "integer", "format": "int32"},
    "tagged union": {"oneOf": [strict(type=text(const="a"), a=NUMBER), strict(type=text(const="b"), b=text())]},
    "one of two types": {"oneOf": [text(), NUMBER]},
    "optional": strict(a={"anyOf": [{"not": {}}, text()]}),
    "nullable": {"type": ["string", "null"], "format": "date"},
    "intersection": {"allOf": [{"type": "object", "properties": {k: NUMBER}, "required": [k]} for k in "ab"]},
    "tuple with a rest": {"type": "array", "prefixItems": [text()], "items": NUMBER, "minItems": 1},
    "repeats allowed": {"type": "array", "items": NUMBER, "uniqueItems": False},
    "recursive": {"type": "object", "properties": {"next": {"$ref": "#"}}, "additionalProperties": False},
    "reference to a property": strict(a=text(format="uuid4"), b={"$ref": "#/properties/a"}),
    "draft 7": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$ref": "#/definitions/Pair",
        "definitions": {"Pair": {"type": "array", "items": [text(format="path"), NUMBER], "minItems": 2}},
    },
    "pattern over a declared key": {
        "type": "object",
        "properties": {"x_id": {"type": "integer"}, "name": text()},
        "patternProperties": {"^x_": {"type": "integer", "minimum": 10}},
        "required": ["x_id"],
        "additionalProperties": False,
    },
    "pattern over only a declared key": {
        "type": "object",
        "properties": {"id": {"type": "integer"}, "name": text()},
        "patternProperties": {"^id$": {"type": "integer", "maximum": 3}},
        "required": ["id"],
    },
    "pattern used up by declared keys": strict(a=text(), b=text())
    | {"patternProperties": {"^(a|b)$": text(maxLength=1)}},
    "decimal as text": text(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"),
    "decimal with few digits": {"anyOf": [NUMBER, text(pattern=r"^[+-]?(?:\d{0,3}|(?=[\d.]{1,6}$)\d*\.\d{0,2})$")]},
    "above zero": {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
    "int64": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    "pattern over a required key": {
        "type": "object",
        "patternProperties": {"^a$": {"type": "boolean"}, "^b[12]$": NUMBER},
        "required": ["a", "b1"],
        "additionalProperties": False,
    },
    "at least two of three": {
        "type": "object",
        "properties": dict.fromkeys("abc", NUMBER),
        "required": ["a", "b"],
        "minProperties": 2,
    },
    "steps": {"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 2},
    "narrow range": {"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.25},
    "negative range": {"type": "number", "exclusiveMinimum": -1, "exclusiveMaximum": 0},
    "integers between fractions": {"type": "integer", "minimum": -2.5, "exclusiveMaximum": 3},
}
ENFORCED = {f"pydantic: {name}": model.model_json_schema() for name, model in MODELS.items()} | WRITTEN

# With the words that tell a client what to change.
REFUSED = {
    "set of strings": (create_model("Answer", tags=(set[str], ...)).model_json_schema(), "#/properties/tags.*enum"),
    "keys by pattern and length": (record(text(pattern="^x", maxLength=3), NUMBER), "propertyNames at #.*pattern"),
    "long constant": ({"const": 12345678901234567891}, "const at #.*string"),
    "wrong type": (strict(a={"type": "array", "uniqueItems": True, "maxItems": "2"}), "#/properties/a.*wrong type"),
    "look-behind": (strict(a=text(pattern="(?<!x)y")), "#/properties/a.*look-around"),
    "look-ahead inside": (text(pattern="^a(?!b)"), "look-around"),
    "overlapping branches": ({"oneOf": [NUMBER, {"type": "integer"}]}, "oneOf.*anyOf"),
    "overlapping, and told to be lenient": (
        {"oneOf": [NUMBER, {"type": "integer"}], "x-guidance": {"lenient": True, "coerce_one_of": True}},
        "oneOf.*anyOf",
    ),
    "not": (strict(a={"not": text()}), "not at #/properties/a"),
    "if": ({"if": text(), "then": text(minLength=1)}, "if at #.*anyOf"),
    "contains": ({"type": "array", "contains": NUMBER}, "contains at #.*prefixItems"),
    "dependent keys": ({"type": "object", "dependentRequired": {"a": ["b"]}}, "dependentRequired at #"),
    "two free keys": ({"type": "object", "minProperties": 2}, "minProperties at #.*required"),
}
