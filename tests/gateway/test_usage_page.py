"""The usage page, in Chromium, on a real gateway whose ledger has records from known days."""

import csv
from contextlib import closing
from datetime import datetime
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.gateway.browser import HTML, chromium, expect_no_sideways_scrolling, figure, watched_page
from tests.gateway.support import gateway_in_process
from tests.usage.support import record
from triton_tally.settings import Settings
from triton_tally.usage.database import Database
from triton_tally.usage.keys import create_key
from triton_tally.usage.storage import add_records

NOW = datetime.fromisoformat("2024-03-02T00:30+00:00")
PRICES = "input=2,output=10"


def used(time, account, prompt_tokens, completion_tokens, **fields):
    milliseconds = int(datetime.fromisoformat(f"{time}+00:00").timestamp() * 1000)
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return record(time=milliseconds, account=account, **counts, **fields)


@pytest.fixture(scope="module")
def site(in_process, tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('ledger')}/usage.sqlite"
    with closing(Database(Settings(database=url))) as database:
        with database.writing() as connection:
            _, admin = create_key(connection, "owner", admin=True)
            key, acme = create_key(connection, "acme", budget_tokens=10_000, budget_period="total")
        by_acme = {"key_id": key.id, "prices": PRICES}
        records = [
            used("2024-03-02T00:10", "acme", 1000, 200, end_user=HTML, **by_acme),
            used("2024-03-01T23:59", "acme", 500, 100, end_user="=1+1", model="large", **by_acme),
            used("2024-02-29T12:00", "=2+2", 30, 3),
            used("2024-02-01T00:00", HTML, 7, 0),
            *(used("2023-04-01T00:00", f"old {n}", 1, 0) for n in range(9)),
        ]
        add_records(database, records)
    with gateway_in_process(in_process.grpc, database=url) as api, chromium() as browser:
        yield SimpleNamespace(url=api.url, browser=browser, admin=admin, acme=acme)


@pytest.fixture
def page(site):
    """On a phone, in a time zone where it is still the day before."""
    with watched_page(site.browser, viewport={"width": 390, "height": 664}, timezone_id="America/Lima") as page:
        page.clock.set_fixed_time(NOW)
        page.goto(f"{site.url}/usage")
        yield page


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def used_bars(page, title):
    bars = page.locator(".chart").filter(has_text=title).locator(".bar:has(*)")
    return bars.evaluate_all("bars => bars.map(bar => bar.ariaLabel)")


def test_an_admin_sees_tokens_and_cost_over_time_and_users_text_stays_text(page, site):
    sign_in(page, site.admin)
    expect(figure(page, "Prompt")).to_have_text("1,530")
    expect(figure(page, "Cost")).to_have_text("0.006")
    expect(figure(page, "Unpriced tokens")).to_have_text("33")
    assert used_bars(page, "Tokens by day") == [
        "2024-02-29: 33 (=2+2 33)",
        "2024-03-01: 600 (acme 600)",
        "2024-03-02: 1,200 (acme 1,200)",
    ]
    heights = [part.bounding_box()["height"] for part in page.locator(".chart").first.locator(".bar > *").all()]
    assert heights[2] == pytest.approx(2 * heights[1], abs=1) and heights[1] > 10
    page.get_by_label("Split by").select_option("Model")
    expect(page.locator("#legend li")).to_have_text(["small", "large"])
    assert used_bars(page, "Cost by day") == ["2024-03-01: 0.002 (large 0.002)", "2024-03-02: 0.004 (small 0.004)"]

    expect(page.locator("#requests td:nth-child(3)").first).to_have_text(HTML)
    expect(page.locator("#requests td:nth-child(3)").nth(1)).to_have_text("=1+1")
    assert page.locator("main img, main b").count() == 0
    expect_no_sideways_scrolling(page)

    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert [(row["day"], row["account"], row["prompt_tokens"]) for row in rows] == [
        ("2024-02-29", "'=2+2", "30"),
        ("2024-03-01", "acme", "500"),
        ("2024-03-02", "acme", "1000"),
    ]


@pytest.mark.slow
def test_each_period_has_its_own_buckets_in_utc(page, site):
    sign_in(page, site.admin)
    for period, first, last, count, requests in [
        ("Last hour", "2024-03-01 23:31", "2024-03-02 00:30", 60, 2),
        ("Last 24 hours", "2024-03-01 01:00", "2024-03-02 00:00", 24, 2),
        ("This month", "2024-03-01", "2024-03-02", 2, 2),
        ("Previous month", "2024-02-01", "2024-02-29", 29, 2),
        ("Last 12 months", "2023-04", "2024-03", 12, 13),
    ]:
        page.get_by_label("Period").select_option(period)
        chart = page.locator(".chart").first
        expect(chart.locator(".times span")).to_have_text([first, last])
        assert (chart.locator(".bar").count(), len(used_bars(page, "Tokens")) >= 2) == (count, True)
        assert figure(page, "Requests").text_content() == str(requests)
    expect(page.locator("#legend li").last).to_have_text("5 others")
    assert page.locator("main img, main b").count() == 0
    expect_no_sideways_scrolling(page)


@pytest.mark.slow
def test_a_key_sees_its_own_account_and_budget_and_serves_both_pages(page, site):
    expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
    sign_in(page, site.acme)
    expect(page.locator("#legend li")).to_have_text(["acme"])
    expect(page.locator("#budgets")).to_contain_text("1,800 of 10,000 tokens in all")
    assert page.locator("meter").evaluate("meter => meter.value / meter.max") == 0.18
    page.get_by_role("link").click()
    expect(page.locator("#model option")).to_have_count(1)
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#report")).to_be_visible()
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("The server does not accept this API key.")
    expect(page.locator("#report")).to_be_hidden()
