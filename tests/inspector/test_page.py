"""Tests of the inspector page in a real browser."""

import re
from operator import add

import pytest
from playwright.sync_api import expect

from pytest_oop import Context, Harness

pytestmark = pytest.mark.xdist_group("browser")

MARKUP = "<img src=x onerror=alert(1)></td><script>alert(2)</script>"


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture
def open_page(page):
    """Yield a function that opens a URL in `page`.

    The test fails on any cross-origin request, console message, page error or dialog.
    """
    violations = []

    def navigate(url):
        origin = url.partition("?")[0]
        page.on("request", lambda r: r.url.startswith(origin) or violations.append(r.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda payload: violations.append(str(payload)))
        page.goto(url)
        return page

    yield navigate
    assert violations == []


def format_line(number):
    return f"shop{number % 3} {'n/a' if number == 7 else number}"


def parse(line):
    shop, amount = line.split()
    return shop, int(amount)


def test_click_toggles_sampling_while_job_runs(env, open_page):
    page = open_page(env.api.url)
    expect(page.get_by_role("status")).to_have_text("Waiting for a job.")
    with env.oop.ignore(max_count=5):
        env.start_job(env.create_endless_rdd().map(format_line).map(parse).reduceByKey(add).collect)
        step_button = page.get_by_role("button", name="map(parse)")
        expect(step_button).to_contain_text(re.compile(r"\d in · [\d,]+ out · 1 lost[\d.K]+/s"))
        expect(page.get_by_label("Failures")).to_contain_text("'shop1 n/a'")

        step_button.click()
        expect(step_button).to_have_attribute("aria-pressed", "true")
        row = page.get_by_label("Samples").locator("tbody tr").first
        expect(row).to_contain_text(re.compile(r"'(shop\d) (\d+)'\('\1', \2\)"))
        step_button.press("Enter")
        expect(page.get_by_label("Samples")).to_contain_text("paused")
        assert not env.api.wait_for_step("map(parse)")["sampling"]
        expect(page.locator("#state")).to_have_text("running")
        assert len(env.finish_job()) == 3
    expect(page.locator("#state")).to_have_text("done")


def test_page_escapes_records_errors_and_names(env, open_page):
    def raise_error(record):
        raise ValueError(record)

    raise_error.__name__ = "<b>x</b>"
    page = open_page(env.api.url)
    with env.oop.ignore(max_fraction=1.0):
        env.start_job(env.create_endless_rdd().map(lambda n: MARKUP).map(raise_error).count)
        page.get_by_role("button", name="map(<b>x</b>)").click()
        expect(page.get_by_label("Samples")).to_contain_text(MARKUP)
        expect(page.get_by_label("Failures")).to_contain_text(f"ValueError: {MARKUP}")
        env.finish_job()
    assert page.locator("main :is(img, b, script)").count() == 0


def test_selected_earlier_job_remains_visible_after_run_ends(page):
    with Harness(inspect=True) as oop, Context() as sc:
        sc.range(5).map(str).collect()
        sc.range(6).map(float).collect()
        page.goto(oop.inspector_url)
        expect(page.get_by_role("button")).to_contain_text("6 in")
        page.get_by_label("Job").select_option("1")
        expect(page.get_by_role("button")).to_contain_text("5 in")
    expect(page.get_by_role("status")).to_contain_text("The run has ended")
    expect(page.get_by_role("button")).to_contain_text("map(str)")
