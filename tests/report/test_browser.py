import pytest

pytestmark = pytest.mark.slow

DESK, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}


@pytest.fixture
def opened(browser, report_of):
    """The report in a browser that is offline, with all that it asked for and complained of."""
    contexts = []

    def open_report(case, viewport=DESK, **options):
        contexts.append(browser.new_context(offline=True, viewport=viewport, **options))
        page, trouble, address = contexts[-1].new_page(), [], report_of(case).as_uri()
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.goto(address)
        return page, trouble

    yield open_report
    for context in contexts:
        context.close()


def test_offline_everything_shows_and_the_answer_is_on_the_first_screen(opened):
    page, trouble = opened("usual")
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    header = page.locator("header").bounding_box()
    assert len(widths) >= 10
    assert min(widths) > 0
    assert header["y"] + header["height"] <= DESK["height"]
    assert trouble == []


def test_the_slider_shows_the_winner_and_its_cost_at_other_traffic(opened):
    page, _ = opened("usual")
    slider, result = page.get_by_role("slider"), page.locator(".ek-slider output strong")
    assert result.inner_text() == "q8_0@vps, for $40 a month"
    accent = "input => getComputedStyle(input).accentColor"
    measured = slider.evaluate(accent)
    slider.press("Home")
    assert result.inner_text() == "On trust: api, for about $2 a month"  # 52,560 requests at $0.0000384
    assert slider.evaluate(accent) != measured
    assert page.locator(".ek-traffic").inner_text() == "At a mean of 1.2 requests a minute (0.01 × today)"
    slider.press("End")
    assert "526M requests a month" in page.locator(".ek-slider output").inner_text()


def test_without_javascript_only_the_slider_is_missing(opened):
    (scripted, _), (plain, _) = opened("usual"), opened("usual", java_script_enabled=False)
    slider = scripted.locator(".ek-slider").inner_text()
    assert not plain.locator(".ek-slider").is_visible()
    assert (
        plain.locator("main").inner_text().split()
        == scripted.locator("main").inner_text().replace(slider, "").split()
    )
    assert "0.01 × today" in plain.locator("#traffic table").inner_text()


@pytest.mark.parametrize("case", ["usual", "twelve hostile names"])
def test_a_phone_scrolls_only_down_and_gets_charts_of_its_own(opened, case):
    page, trouble = opened(case, PHONE)
    page.locator("details").evaluate_all("all => all.forEach(details => { details.open = true; })")
    too_wide = (
        "all => all.filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.textContent)"
    )
    assert page.locator("html, .ek-scroll, pre").evaluate_all(too_wide) == []
    assert page.locator("img").evaluate_all("images => images.every(image => image.currentSrc !== image.src)")
    assert page.evaluate("window.hacked") is None
    assert trouble == []


def test_print_unfolds_the_tables_and_drops_the_controls(opened):
    page, _ = opened("usual", {"width": 680, "height": 1000})  # A4 between its margins
    folded = page.locator("#quality details").first
    closed_height = folded.bounding_box()["height"]
    page.emulate_media(media="print")
    assert folded.bounding_box()["height"] > 4 * closed_height
    assert not page.get_by_role("slider").is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 680
