"""A request with images under a budget, for which the gateway has the prompt counted before it runs."""

from decimal import Decimal
from unittest import mock

import pytest

from tests.gateway.support import CHAT
from tests.harness import serve_in_process
from tests.images.tiny import picture, saved, says
from tests.usage.support import Caller, make_key
from triton_tally.images.processor import Processor
from triton_tally.preprocess.image_urls import ImageUrls

BODY = {"messages": [says(picture(), "What?")], "ignore_eos": True}
SQUARE, STRIP = (saved(picture().resize(size)) for size in ((64, 64), (64, 8)))
BUDGET = "0.0011"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('budgets')}/usage.sqlite"


@pytest.fixture(scope="module")
def caller(built, url):
    settings = {"database": url, "replay_step_ms": 0, "prices": "input=1,output=100"}
    with serve_in_process(built("idefics3", "replay").path, **settings) as server:
        yield lambda account: Caller(server.openai, make_key(url, account, budget_cost=BUDGET)[1])


def test_a_url_that_gives_a_smaller_image_than_was_counted_buys_no_longer_reply(caller):
    client = caller("shrinks")
    with mock.patch.object(ImageUrls, "read", side_effect=[SQUARE, STRIP]):
        reply = client.call(CHAT, BODY)
    assert Decimal(client.usage(reply.id)["cost"]) <= Decimal(BUDGET)


def test_one_that_gives_a_larger_image_is_refused(caller):
    with mock.patch.object(ImageUrls, "read", side_effect=[STRIP, SQUARE]):
        reply = caller("grows").call(CHAT, BODY)
    assert reply.status == 400 and "an image's URL" in reply.body["error"]["message"]


def test_an_image_is_processed_once_for_each_account(caller):
    with mock.patch.object(Processor, "process", autospec=True, side_effect=Processor.process) as process:
        for number, account in enumerate(("one", "other"), 1):
            assert (caller(account).call(CHAT, BODY).status, process.call_count) == (200, number)
