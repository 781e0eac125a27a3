"""Records, keys, budgets and reports through one real server on SQLite. The tests run in their order."""

import csv
import io
import json
import re
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import openai
import promql_parser
import pytest
from openai.types.admin.organization import UsageCompletionsResponse

from tests.gateway.support import CHAT, gateway, says
from tests.harness import DIRECT, ROOT, SMOL, Refused, serve, tally, wait_for
from tests.usage.support import COUNTS, Caller, counts, make_key, report
from triton_tally.cli import main

SECRET_TEXT = "the swordfish password"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('ledger')}/josé's data/usage.sqlite"


@pytest.fixture(scope="module")
def server(url):
    with serve("--engine=replay", "--replay-step-ms=1", "--prices=input=0.10,output=0.40", "--database", url) as server:
        yield server


@pytest.fixture(scope="module")
def caller(server, url):
    return lambda account, **limits: Caller(server.openai, make_key(url, account, **limits)[1])


def test_the_first_key_closes_the_gateway_and_revoking_the_last_does_not_open_it(server, url):
    nobody = Caller(server.openai, "unused")
    assert nobody.usage(nobody.complete().id)["account"] == "default"
    made = tally("keys", "create", "acme", "--rpm=100", "--expires=2999-01-01", "--database", url)
    (secret,) = made.stdout.split()
    assert (nobody.complete().code, Caller(server.openai, secret).complete().status) == ("invalid_api_key", 200)
    (key,) = json.loads(tally("keys", "list", "--format=json", "--database", url).stdout)
    assert (key["account"], key["status"], key["rpm"], key["spent_tokens"]) == ("acme", "active", 100, 19)
    assert tally("keys", "revoke", key["id"], "--database", url).returncode == 0
    assert "is revoked" in Caller(server.openai, secret).complete().body["error"]["message"]
    assert [nobody.call(path).status for path in ("/v1/models", "/usage/totals", "/v1/usage/x")] == [401] * 3
    assert secret not in stored_text(url) + made.stderr + server.log


def stored_text(url):
    with sqlite3.connect(url.removeprefix("sqlite:///")) as connection:
        return "\n".join(connection.iterdump())


@pytest.mark.parametrize(
    "fields",
    [{"n": 3}, {"prompt": [SECRET_TEXT, "b", "c d"], "n": 2}, {"max_tokens": 0, "echo": True, "logprobs": 1}],
    ids=str,
)
def test_a_finished_requests_record_equals_its_usage(server, url, caller, fields):
    client = caller(account := f"exact {len(str(fields))}")
    forged = {"account": "other", "request_id": "mine", "gateway_grant": "{}", "end_user": "x"}
    reply = client.call(
        "/v1/completions", {"prompt": SECRET_TEXT, "user": "=1+1\0"} | forged | fields, **{"x-request-id": "mine"}
    )
    found, usage = client.usage(reply.id), counts(reply.body["usage"])
    cost = (usage["prompt_tokens"] * Decimal("0.10") + usage["completion_tokens"] * Decimal("0.40")) / 10**6
    assert {name: found[name] for name in COUNTS} == usage
    assert (found["account"], found["user"], found["model"], Decimal(found["cost"])) == (
        account,
        "=1+1\ufffd",
        SMOL,
        cost,
    )
    assert found["outcome"] == reply.body["choices"][0]["finish_reason"]
    assert 0 <= found["queue_ms"] <= found["total_ms"]
    assert client.call("/usage/totals").body == [{"requests": 1, **usage, "cost": found["cost"], "unpriced_tokens": 0}]
    lines = wait_for(lambda: [json.loads(line) for line in server.log.splitlines() if reply.id in line])
    assert {line["event"] for line in lines} == {"request"}
    assert "swordfish" not in stored_text(url) + server.log


def test_a_client_that_hangs_up_pays_for_what_was_generated(server, caller):
    client, before = caller("leaver"), server.metrics()["tally_generation_tokens_total"]
    stream = client.stream().read(300)
    stream.hang_up()
    found = client.usage(stream.id)
    assert (found["outcome"], found["prompt_tokens"]) == ("cancelled", 3)
    assert 300 <= stream.tokens <= found["completion_tokens"] < 8000
    assert found["completion_tokens"] == server.metrics()["tally_generation_tokens_total"] - before


def test_tritons_own_clients_name_their_account(server, url):
    server.generate(text_input="a b c", max_tokens=2, account="direct", request_id="job/1", end_user="=1+1")
    server.generate(text_input="a b c", max_tokens=1, account="direct", request_id="job/1")
    server.generate(text_input="a b c", tokenize_only=True, account="direct")
    with pytest.raises(Refused, match="account must have at most 128 characters"):
        server.generate(text_input="a", account="x" * 129)
    (row,) = report(url, "--request", "job/1")
    assert (row["account"], row["prompt_tokens"], row["completion_tokens"]) == ("direct", 6, 3)
    written = tally("usage", "--database", url, "--account=direct", "--by=user", "--format=csv").stdout
    assert [(row["user"], row["requests"], row["cost"]) for row in csv.DictReader(io.StringIO(written))] == [
        ("", "1", "0.0000007"),
        ("'=1+1", "1", "0.0000011"),
    ]


def test_a_key_sees_only_its_own_account_unless_it_is_an_admins(caller):
    first, second, admin = caller("first", budget_tokens=10**9), caller("second"), caller("root", admin=True)
    reply = first.complete()
    second.complete()
    assert (second.call(f"/v1/usage/{reply.id}").status, admin.usage(reply.id)["account"]) == (404, "first")
    for path in ("/usage/totals?by=account", "/usage/requests", "/usage/budgets"):
        seen = [{row["account"] for row in client.call(path).body} for client in (first, second, admin)]
        assert seen[0] == {"first"} <= seen[2] and seen[1] <= {"second"}
    page = second.call(f"/v1/organization/usage/completions?start_time={int(time.time()) - 99}&project_ids=first")
    assert not any(bucket["results"] for bucket in page.body["data"])


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ("/usage/totals?by=colour", "by"),
        ("/usage/totals?since=yesterday", "since"),
        ("/usage/totals?since=2026-02-01&until=2026-01", "until"),
        ("/usage/requests?limit=0", "limit"),
        ("/v1/organization/usage/completions", "start_time"),
        ("/v1/organization/usage/embeddings?start_time=1&bucket_width=1w", "bucket_width"),
        ("/v1/organization/usage/completions?start_time=1&limit=32", "limit"),
    ],
)
def test_a_bad_query_is_refused_by_name(admin, query, field):
    reply = admin.call(query)
    assert (reply.status, reply.body["error"]["param"]) == (400, field)


@pytest.fixture(scope="module")
def admin(caller):
    return caller("root", admin=True)


def test_the_official_client_reads_the_usage_api(server, url):
    key_id, secret = make_key(url, "reader")
    client = Caller(server.openai, secret)
    sent = [client.call(CHAT, {"messages": says("Hi"), "user": user}).body["usage"] for user in ("ann", "ann", "bob")]
    usage = openai.OpenAI(
        base_url=f"{server.openai}/v1", admin_api_key=secret, api_key="unused"
    ).admin.organization.usage
    for width, seconds in (("1m", 60), ("1h", 3600), ("1d", 86400)):
        options = {"start_time": int(time.time()) - 3 * seconds, "bucket_width": width, "limit": 2}
        options |= {"group_by": ["user_id", "api_key_id", "project_id"], "user_ids": ["ann"]}
        pages = [usage.completions(**options)]
        while pages[-1].has_more:
            pages.append(usage.completions(**options, page=pages[-1].next_page))
        buckets = [
            b for page in pages for b in UsageCompletionsResponse.model_validate(page.to_dict(), strict=True).data
        ]
        assert [b.start_time for b in buckets] == list(range(buckets[0].start_time, buckets[-1].end_time, seconds))
        results = [result for bucket in buckets for result in bucket.results]
        assert {(r.user_id, r.api_key_id, r.project_id, r.model) for r in results} == {("ann", key_id, "reader", None)}
        assert [
            sum(getattr(r, name) for r in results) for name in ("num_model_requests", "input_tokens", "output_tokens")
        ] == [
            2,
            2 * sent[0]["prompt_tokens"],
            2 * sent[0]["completion_tokens"],
        ]


def test_models_and_expiry(caller):
    assert caller("a", models=("SmolLM2-135M-Instruct",)).complete().status == 200
    other = caller("a", models=("story",))
    assert (other.complete().status, other.complete().code) == (403, "model_not_allowed")
    assert other.call("/tokenize", {"prompt": "a"}).status == 403
    assert other.call("/v1/models").body["data"] == []
    assert [one.call("/v1/models/ensemble").status for one in (other, caller("a"))] == [403, 200]
    for name in ("ensemble", "x"):
        replies = [other.complete(model=name), other.call("/tokenize", {"model": name, "prompt": "a"})]
        for reply in (*replies, other.call(f"/v1/models/{name}")):
            assert "SmolLM2" not in reply.body["error"]["message"]
    assert f"use {SMOL}" in caller("a").complete(model="x").body["error"]["message"]
    assert "is expired" in caller("a", expires=1).complete().body["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "word " * 30}),
        ("/detokenize", {"tokens": [500] * 30}),
        ("/v1/messages/count_tokens", {"messages": says("a")}),
        ("/v1/responses/input_tokens", {"input": "a"}),
    ],
)
def test_counting_is_free_and_within_the_rate_limits(caller, path, body):
    for limit, most in (("rpm", 1), ("tpm", 20)):
        client = caller("counter", budget_tokens=1, **{limit: most})
        first, second = client.call(path, body), client.call(path, body)
        assert (first.status, second.status) == (200, 429)
        assert f"({limit})" in second.body["error"]["message"]
    assert client.call("/usage/requests").body == []


def test_rate_limits_answer_as_openai_does(server, caller):
    client = caller("hasty", rpm=2, tpm=1000)
    replies = [client.complete() for _ in range(3)]
    assert [(r.status, r.headers["x-ratelimit-remaining-requests"]) for r in replies] == [
        (200, "1"),
        (200, "0"),
        (429, "0"),
    ]
    assert (replies[2].code, replies[2].headers["x-ratelimit-limit-tokens"]) == ("rate_limit_exceeded", "1000")
    assert 1 < int(replies[2].headers["retry-after"]) <= 61
    wait_for(lambda: re.search(rf'"refusal", "request_id": "{replies[2].id}".*"hasty".*429', server.log))

    single = caller("single", max_parallel=1)
    stream = single.stream().read(1)
    assert "max_parallel" in single.complete().body["error"]["message"]
    assert single.call("/tokenize", {"prompt": "a"}).status == 429
    stream.hang_up()
    single.usage(stream.id)
    assert [single.complete().status for _ in range(5)] == [200] * 5


def test_64_requests_through_two_gateways_spend_a_small_budget_and_no_more(server, url):
    _, secret = make_key(url, "thrifty", budget_tokens=3000)
    with gateway(server.grpc, "--database", url) as second:
        clients = [Caller(server.openai, secret), Caller(second.api.url, secret)]

        def ask(number):
            if number % 8 == 7:  # no max_tokens, and it would fill the context
                return clients[number // 8 % 2].call(CHAT, {"messages": says("Hi"), "ignore_eos": True})
            return clients[number % 2].complete(max_tokens=40 + number, n=1 + number % 2)

        with ThreadPoolExecutor(64) as pool:
            replies = list(pool.map(ask, range(64)))
    spent = sum(reply.body["usage"]["total_tokens"] for reply in replies if reply.status == 200)
    assert 0.95 * 3000 <= spent <= 3000
    assert {(r.status, r.code, r.headers["x-should-retry"]) for r in replies if r.status != 200} == {
        (429, "insufficient_quota", "false")
    }
    assert clients[0].call("/usage/budgets").body[0]["spent_tokens"] == spent


def test_a_refused_request_costs_and_holds_nothing(server, caller):
    client = caller("careful", budget_tokens=100)
    assert client.complete(top_k=-5, max_tokens=97).body["error"]["param"] == "top_k"
    assert server.metrics()['tally_refusals_total{reason="invalid_request",step="preprocessing"}'] > 0
    assert client.complete([500] * 9000).code == "context_length_exceeded"
    assert client.complete(max_tokens=5000).body["usage"]["total_tokens"] == 100


def test_the_dashboards_queries_fit_the_real_metrics(server, smol):
    """Each selector finds a series, and that has the labels which its query groups by and its legend shows."""
    series = []
    for address in (server.metrics_url, f"{server.openai}/metrics", smol.metrics_url):
        with DIRECT.open(address) as reply:
            for name, labels in re.findall(r"^(\w+)\{(.*)\} \S+$", reply.read().decode(), re.M):
                series.append((name, dict(re.findall(r'(\w+)="([^"]*)"', labels))))
    dashboard = json.loads((ROOT / "scripts/deploy/grafana-dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(targets) > 10
    for target in targets:
        query = target["expr"].replace("$__rate_interval", "1m").replace("$model", ".*")
        wanted = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= wanted, query
        for selector in selectors(promql_parser.parse(query)):
            matchers = selector.matchers.matchers
            assert any(
                name == selector.name
                and wanted <= labels.keys()
                and all(m.name in labels and re.fullmatch(m.value, labels[m.name]) for m in matchers)
                for name, labels in series
            ), query
    assert server.metrics()["tally_queue_seconds_count"] > 0
    with DIRECT.open(f"{server.openai}/metrics") as reply:
        assert re.search(r'code="insufficient_quota"\} [1-9]', reply.read().decode())


def selectors(node):
    if isinstance(node, promql_parser.VectorSelector):
        return [node]
    children = [getattr(node, name, None) for name in ("expr", "lhs", "rhs", "vector_selector")]
    return [found for child in filter(None, [*children, *getattr(node, "args", ())]) for found in selectors(child)]


def test_a_gateway_alone_needs_no_writable_disk(replay, monkeypatch):
    monkeypatch.setenv("TALLY_DATABASE", "")
    monkeypatch.setenv("TALLY_HOME", "/proc/nowhere")
    with gateway(replay.grpc) as alone:
        client = Caller(alone.api.url, "unused")
        assert (client.complete().status, client.call("/usage/totals").code) == (200, "no_ledger")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["keys", "create", " acme"], "ACCOUNT must have from 1 to 128 printable characters"),
        (["keys", "create", "acme", "--rpm=0"], "--rpm must be a whole number from 1 to"),
        (["keys", "create", "acme", "--budget-period=day"], "--budget-period needs --budget-tokens"),
        (["keys", "create", "acme", "--models="], "--models must name at least one"),
        (["keys", "create", "acme", "--expires=soon"], "--expires must be a date"),
        (["keys", "revoke", "sk-tally-secret"], "No key has such an id"),
        (["usage", "--by=colour"], "--by must list some of month, day"),
        (["usage", "--request=nothing"], "No usage is on record for 'nothing'"),
        (["usage", "--prune-before=2026-01-01", "--account=a"], "takes no --account"),
        (["usage", "--database=sqlite:///nowhere.sqlite"], "There is no usage database at"),
        (["serve", "--prices=input=cheap"], "--prices: input must be a number of at least 0, got 'cheap'"),
        (["serve", "--prices=in=1"], "--prices must give each of input, cached_input, output at most once"),
    ],
)
def test_a_bad_command_says_what_is_wrong(server, url, monkeypatch, capsys, command, message):
    monkeypatch.setenv("TALLY_DATABASE", url)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(command) == 1
    assert message in capsys.readouterr().err
