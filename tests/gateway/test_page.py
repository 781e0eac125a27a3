"""The page, in the system's Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.gateway.support import gateway

HTML = '<img src=x onerror="window.hacked=1"><b>Héllo</b> 🦜'
BROWSERS = ("chromium", "chromium-browser", "google-chrome")

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def page(browser, parrot):
    page, errors, urls = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(parrot.url)
    yield page
    page.close()
    assert errors == []
    assert [url for url in urls if not url.startswith("http://127.0.0.1:")] == []


def run(page, text):
    page.locator("textarea").fill(text)
    page.keyboard.press("Control+Enter")


def figure(page, name):
    return page.locator(f"#usage dt:text-is('{name}') + dd")


def test_a_chat_shows_html_as_text_with_a_token_for_each_one_counted(page, parrot):
    usage = parrot.chat(HTML)["usage"]
    run(page, HTML)
    expect(figure(page, "Generated")).to_have_text(str(usage["completion_tokens"]))
    assert page.locator(".token").count() == usage["completion_tokens"]
    assert page.locator(".passage").text_content() == f"{HTML}<|im_end|>"
    page.locator(".token").first.hover()
    expect(page.locator("#alternatives tr.chosen")).to_have_text("<60.65%")
    assert page.locator("main img, main b").count() == 0
    assert page.locator(".token").first.evaluate("token => token.style.getPropertyValue('--p')") == "60.7%"

    run(page, "Again")
    expect(page.locator(".passage").last).to_have_text("Again<|im_end|>")
    expect(figure(page, "Prompt")).to_be_visible()


def test_a_text_is_scored_and_explored_by_keyboard_alone(page):
    for key in ("Shift+Tab", "Shift+Tab", "ArrowRight", "ArrowRight", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type("One two three")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(figure(page, "Total logprob")).to_have_text("-1.00")
    for key in ("Tab", "Tab"):
        page.keyboard.press(key)
    expect(page.locator("#summary")).to_contain_text("no probability")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#summary")).to_have_text("␣two has logprob -0.500")
    assert page.locator("#alternatives tr").count() == 10


def test_a_completion_joins_split_characters_and_escape_stops_it(page, parrot_server):
    page.get_by_label("Complete").check()
    page.get_by_label("Max tokens").fill("4000")
    run(page, "🦜 你好 " * 500)
    expect(page.locator(".passage")).to_have_text(re.compile("^(🦜 你好 ){502}"))
    page.keyboard.press("Escape")
    expect(page.locator("#stop")).to_be_disabled()
    parrot_server.wait_until_idle()
    assert page.locator("#usage").text_content() == page.locator("#error").text_content() == ""


def test_the_page_asks_for_the_key_and_shows_refusals(page, parrot_server):
    with gateway(parrot_server.grpc, key="sesame") as started:
        page.goto(started.api.url)
        page.get_by_label("API key").fill("sesame")
        run(page, "word " * 9000)
        expect(page.get_by_role("alert")).to_contain_text("8192 tokens")
        run(page, "Hello")
        expect(page.locator("#output")).to_have_text("HelloHello<|im_end|>")
