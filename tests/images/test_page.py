"""Images in the playground, in Chromium."""

from playwright.sync_api import expect

from tests.gateway.browser import HTML, chromium, expect_no_sideways_scrolling, figure, run, watched_page
from tests.images.tiny import picture, saved, says

TRANSFER = """(box, [kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(bytes)], `${kind}.png`, { type: "image/png" }));
  const options = { bubbles: true, clipboardData: data, dataTransfer: data };
  box.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


def test_images_come_by_file_paste_and_drop_and_their_tokens_are_those_of_transformers(server, reference):
    pictures = [picture(seed=seed) for seed in range(3)]
    ids = reference("idefics3").ids([says(*pictures, "What?")])
    with chromium() as browser, watched_page(browser, viewport={"width": 390, "height": 664}) as page:
        page.goto(server.openai)
        page.get_by_label("Max tokens").fill("3")
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add image").press("Enter")
        files = {HTML: saved(pictures[0], "JPEG"), "notes.png": b"Not an image", "extra": saved(pictures[0])}
        chooser.value.set_files([{"name": name, "mimeType": "text/plain", "buffer": b} for name, b in files.items()])
        expect(page.get_by_role("alert")).to_contain_text("notes.png cannot be read as an image")
        page.get_by_role("button", name="Remove extra").click()
        for kind, image in zip(("paste", "drop"), pictures[1:], strict=True):
            page.locator("textarea").evaluate(TRANSFER, [kind, list(saved(image))])

        run(page, "word " * 1000)
        expect(page.get_by_role("alert")).to_contain_text("max_prompt_chars")
        expect(page.locator("#images img")).to_have_count(3)
        expect_no_sideways_scrolling(page)
        (message,) = run(page, "What?")["messages"]
        assert [part["type"] for part in message["content"]] == [*["image_url"] * 3, "text"]
        expect(figure(page, "Prompt")).to_have_text(str(len(ids)))
        expect(figure(page, "Image tokens")).to_have_text(str(ids.count(reference("idefics3").placeholder)))

        page.reload()
        shown = page.locator("main img").evaluate_all("all => all.map(image => [image.alt, image.naturalWidth])")
        assert shown == [[name, pictures[0].width] for name in (HTML, "paste.png", "drop.png")]
        page.locator(".token").first.click()
        expect(page.locator("#alternatives button").last).to_be_disabled()
        assert run(page, "And?")["messages"][0] == message
