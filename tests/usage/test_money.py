"""Budgets in money, an account's prices, and OpenAI's Costs API, at gateways in front of the real steps."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from fractions import Fraction

import openai
import pytest
from openai.types.admin.organization import UsageCostsResponse

from tests.gateway.support import CHAT, COMPLETIONS, says
from tests.harness import serve_in_process
from tests.usage.support import Caller, make_key, record, set_account
from triton_tally.cli import main
from triton_tally.protocol.model_names import spellings
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir
from triton_tally.usage import accounts, storage
from triton_tally.usage.database import Database

PRICES = {"cheap": (Fraction("0.1"), Fraction("0.4")), "dear": (Fraction(3), Fraction(15))}


def test_64_requests_for_two_models_through_two_gateways_and_keys_spend_an_accounts_budget_and_no_more(
    small_engine, settings, monkeypatch, tmp_path
):
    monkeypatch.setenv("TALLY_HOME", str(tmp_path))
    url, budget = settings.database, "0.02"
    secrets = [make_key(url, "thrifty")[1] for _ in range(2)]
    set_account(url, "thrifty", budget_cost=budget, prices="dear:input=3,output=15")
    shared = {"database": url, "replay_step_ms": 0, "prices": "input=0.1,output=0.4"}
    with (
        serve_in_process(small_engine, served_model_name="cheap", **shared) as cheap,
        serve_in_process(small_engine, served_model_name="dear", **shared) as dear,
    ):
        clients = [Caller(server.openai, secret) for server in (cheap, dear) for secret in secrets]

        def ask(number):
            if number % 16 == 15:  # no max_tokens, and it would fill the context
                return clients[3].call(CHAT, {"messages": says("Hi"), "ignore_eos": True})
            return clients[number % 4].complete(max_tokens=30 + number, n=1 + number % 3 // 2)

        with ThreadPoolExecutor(64) as pool:
            replies = list(pool.map(ask, range(64)))
        (shown,) = clients[0].call("/usage/budgets").body
    answers = [reply.body for reply in replies if reply.status == 200]
    spent = sum(
        price * answer["usage"][name] / 10**6
        for answer in answers
        for price, name in zip(PRICES[answer["model"]], ("prompt_tokens", "completion_tokens"), strict=True)
    )
    assert {answer["model"] for answer in answers} == set(PRICES)
    assert 0.95 * Fraction(budget) <= spent == Fraction(shown["spent_cost"]) <= Fraction(budget)
    assert {(reply.status, reply.code) for reply in replies if reply.status != 200} == {(429, "insufficient_quota")}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('money')}/usage.sqlite"


@pytest.fixture(scope="module")
def server(small_engine, url):
    """It has no prices of its own."""
    with serve_in_process(small_engine, replay_step_ms=0, database=url, served_model_name="small") as server:
        yield server


def test_an_accounts_price_takes_effect_at_once_and_old_records_keep_theirs(server, url, capsys):
    client, costs = Caller(server.openai, make_key(url, "acme", budget_cost="1")[1]), []
    assert (client.complete().code, client.call("/tokenize", {"prompt": "a"}).status) == ("model_not_priced", 200)
    for prices in ("small:input=1,output=10", "small:input=2"):
        assert main(["accounts", "set", "acme", "--prices", prices, "--database", url]) == 0
        costs.append(client.complete(max_tokens=5).id)
    assert "Warning" not in capsys.readouterr().err
    assert [client.usage(each)["cost"] for each in costs] == ["0.000053", "0.000006"]
    direct = server.generate(text_input="a", max_tokens=1, account="acme", request_id="direct", return_cost=True)
    assert direct["cost"][0].decode() == client.usage("direct")["cost"] != "0"
    assert main(["accounts", "set", "acme", "--prices=small:none", "--prices=smal:input=1", "--database", url]) == 0
    assert "a model named 'smal'. Did you mean small?" in capsys.readouterr().err
    assert client.complete().code == "model_not_priced"
    assert main(["accounts", "list", "--format=json", "--database", url]) == 0
    (listed,) = json.loads(capsys.readouterr().out)
    assert listed["prices"] == {"smal": {"input": "1", "cached_input": "1", "output": "0"}}


def test_limits_that_no_key_is_under_are_pointed_out(server, url, capsys):
    make_key(url, "globex")
    for name, warnings in (("globex", []), ("globx", ["is new. Did you mean globex?", "it has none yet"])):
        assert main(["accounts", "set", name, "--rpm=5", "--database", url]) == 0
        said = capsys.readouterr().err
        assert said.count("Warning") == len(warnings) and all(each in said for each in warnings)


def test_an_accounts_models_and_expiry_bind_its_keys(server, url):
    client = Caller(server.openai, make_key(url, "bound")[1])
    set_account(url, "bound", models="other")
    assert "This account may use only other" in client.complete().body["error"]["message"]
    set_account(url, "bound", models=None, expires="2001-01-01")
    assert client.complete().headers["x-key-status"] == "expired"


def test_the_official_client_reads_costs_and_sees_an_adapter_as_the_model(server, url):
    counts = {"prompt_tokens": 1000, "cached_tokens": 400, "completion_tokens": 70}
    priced = counts | {"prices": "input=0.1,cached_input=0.025,output=3.000000000000000001"}
    made = [record(account="buyer", adapter=adapter, **priced) for adapter in ("", "pirate", "pirate")]
    made += [record(account="buyer", **counts), record(account="other", **priced)]
    storage.add_records(Database(Settings(database=url)), made)
    secret, start = make_key(url, "buyer")[1], int(time.time()) - 86_400
    usage = openai.OpenAI(base_url=f"{server.openai}/v1", admin_api_key=secret, api_key="x").admin.organization.usage

    def results(page):
        return [result for bucket in page.data for result in bucket.results]

    page = usage.costs(start_time=start, group_by=["line_item", "project_id"])
    lines = results(UsageCostsResponse.model_validate(page.to_dict(), strict=True))
    assert {line.project_id for line in lines} == {"buyer"} and len(lines) == 6
    (cached,) = results(usage.costs(start_time=start, group_by=["line_item"], line_items=["pirate, input_cached"]))
    assert (cached.quantity, cached.amount.value) == (800, 0.00002)
    exact = json.loads(usage.with_raw_response.costs(start_time=start).text, parse_float=Decimal)
    amounts = [result["amount"]["value"] for bucket in exact["data"] for result in bucket["results"]]
    assert amounts == [Decimal("0.00084000000000000000021")]
    by_model = results(usage.completions(start_time=start, group_by=["model"]))
    assert {each.model: each.input_uncached_tokens for each in by_model} == {"small": 1200, "pirate": 1200}
    assert [each.output_tokens for each in results(usage.completions(start_time=start, models=["pirate"]))] == [140]
    fed = Caller(server.openai, secret).call("/usage/records?limit=3").body
    rest = Caller(server.openai, secret).call(f"/usage/records?after={fed['next']}").body
    assert sorted(entry["id"] for entry in fed["data"] + rest["data"]) == sorted(each.id for each in made[:4])


def test_a_price_for_one_model_is_not_that_of_another_built_from_the_same_source(server, url, small_engine):
    """As with `smol` and `smol-int4`, both from the folder `smol`."""
    source = EngineDir.open(small_engine).manifest.model
    client = Caller(server.openai, make_key(url, "twins")[1])
    set_account(url, "twins", prices=dict.fromkeys(spellings(source), "input=9"))
    server.generate(text_input="a", max_tokens=1, account="twins", request_id="twin")
    assert ["cost" in client.usage(each) for each in ("twin", client.complete().id)] == [False, False]


LONG = [*says("one two " * 3000), {"role": "assistant", "content": "Yes"}, *says("three " * 20)]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "string", "minLength": 900}}}
FEATURES = {
    "beams": (COMPLETIONS, {"prompt": ["a b", "c"], "n": 2, "beam_width": 3, "max_tokens": 900, "ignore_eos": True}),
    "cut": (COMPLETIONS, {"prompt": "a " * 9000, "truncate_prompt_tokens": 9, "max_tokens": 900, "ignore_eos": True}),
    "schema": (CHAT, {"messages": says("a " * 30), "response_format": SCHEMA, "verbosity": "low"}),
    "no reasoning": (CHAT, {"messages": says("a"), "max_reasoning_tokens": 0, "ignore_eos": True}),
    "auto": ("/v1/responses", {"input": [*LONG[:2], *LONG], "truncation": "auto", "ignore_eos": True}),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_what_changes_a_prompt_or_a_reply_stays_within_a_budget_in_money(server, url, feature):
    with closing(Database(Settings(database=url))) as database, database.writing() as connection:
        accounts.set_account(connection, feature, {"prices": {"small": "input=0.001,cached_input=0.001,output=100"}})
    client = Caller(server.openai, make_key(url, feature, budget_cost="0.00122")[1])
    reply = client.call(*FEATURES[feature])
    assert reply.status == 200, reply.body
    record = client.usage(reply.id)
    assert (record["completion_tokens"], record["outcome"]) == (12, "length")
    assert Decimal(record["cost"]) <= Decimal("0.00122")
