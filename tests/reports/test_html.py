"""The HTML report in a real browser."""

from operator import add

import pytest
from playwright.sync_api import expect

from pytest_oop.reports import html

pytestmark = pytest.mark.xdist_group("browser")


def parse(line):
    separator = " "
    fields = line.split(separator)
    return fields[0], int(fields[1])


def raise_error(record):
    raise ValueError(record)


@pytest.fixture
def entries(run_and_read_entries, oop_sc):
    lines = ["Rossi 1"] * 197 + ["Verdi March", "Neri April", "Bianchi" * 40]
    job = oop_sc.parallelize(lines).map(parse).reduceByKey(add).collect
    return [
        *run_and_read_entries(job, "t.py::test_dirty", ignore="6%"),
        *run_and_read_entries(job, "t.py::test_strict"),
    ]


@pytest.fixture
def open_report(browser, tmp_path):
    """Return a function that opens the report of `entries` offline.

    Any external request, console message, page error or dialog fails the test.
    """
    contexts, errors = [], []

    def open_page(entries, **options):
        path = tmp_path / "report.html"
        path.write_text(html.render_report(entries), "utf-8")
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("request", lambda r: r.url.startswith(path.as_uri()) or errors.append(r.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda error: errors.append(str(error)))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []


def test_page_shows_pipeline_failing_line_and_differing_variables(open_report, entries):
    job = open_report(entries, java_script_enabled=False).locator(".job").first

    expect(job.locator("h2")).to_have_text("t.py::test_strict")
    expect(job.locator(".lossy text")).to_have_text(["map(parse)", "200 in · 197 out · 3 lost"])
    expect(job.locator("h4")).to_contain_text(["ValueError", "IndexError"])
    group = job.locator(".group").first
    expect(group.locator(".failing")).to_have_text("return fields[0], int(fields[1])")
    expect(group.locator(".differs th code")).to_have_text(["line", "fields"])
    expect(group.locator(".differs td").first).to_contain_text("'Neri April' index 198")
    expect(group.locator("tr:not(.differs)", has_text="separator")).to_be_visible()


def test_page_shows_ignored_fraction_and_limit(open_report, entries):
    page = open_report(entries)

    page.locator(".overview .ignored a").first.click()

    expect(page.locator(".limit")).to_be_in_viewport()
    expect(page.locator(".limit")).to_have_text("1.5% of the data lost; the limit is 6%")
    expect(page.locator("meter")).to_have_js_property("value", 0.25)


def test_expand_copy_and_search_work_by_keyboard(open_report, entries):
    page = open_report(entries, permissions=["clipboard-read", "clipboard-write"])

    def focus_with_tab(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus-visible").count():
                return
        pytest.fail(f"Tab never reached {selector}")

    focus_with_tab("[aria-label='Search tests']")
    page.keyboard.type("DIRTY verdi")
    expect(page.locator("h2:visible")).to_have_text(["t.py::test_dirty"])
    focus_with_tab(".ignored > summary")
    page.keyboard.press("Enter")
    focus_with_tab("button")
    page.clock.pause_at("2100-01-01")  # A timer resets the "Copied" label.
    page.keyboard.press("Space")
    expect(page.locator("button:visible")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == entries[0].command
    focus_with_tab("[aria-label='Search records']")
    page.keyboard.type("april")
    expect(page.locator(".records tbody tr:visible")).to_contain_text(["'Neri April'"])
    expect(page.locator(".ignored .records output")).to_have_text("1 of 3")


MINIMUM_CONTRAST_SCRIPT = """() => {
  const getLuminance = (color) => color.match(/[\\d.]+/g).slice(0, 3)
    .map((c) => (c / 255 <= 0.04045 ? c / 255 / 12.92 : ((c / 255 + 0.055) / 1.055) ** 2.4))
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  const getBackdropLuminance = (element) => {
    const color = getComputedStyle(element).backgroundColor;
    return color.startsWith("rgba")
      ? getBackdropLuminance(element.parentElement)
      : getLuminance(color);
  };
  const ratios = [...document.querySelectorAll("main *:not(svg *)")].map(
    (element) => getLuminance(getComputedStyle(element).color) / getBackdropLuminance(element));
  const minimum = Math.min(...ratios.map((r) => Math.max(r, 1 / r)));
  return [minimum, getBackdropLuminance(document.body)];
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_narrow_viewport_has_sufficient_contrast_and_no_overflow(open_report, entries, scheme):
    page = open_report(entries, color_scheme=scheme, viewport={"width": 340, "height": 700})
    page.locator(".ignored > summary").click()

    contrast, background = page.evaluate(MINIMUM_CONTRAST_SCRIPT)

    assert contrast >= 4.5
    assert (background < 0.5) == (scheme == "dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_markup_in_records_and_names_is_escaped(open_report, run_and_read_entries, oop_sc):
    markup = '</code></td></script></svg>"><img src=x onerror=alert(1)><!--{{7*7}}'
    function = lambda record: raise_error(record)  # noqa: E731
    function.__name__ = markup

    job = oop_sc.parallelize([markup]).map(function).collect

    page = open_report(run_and_read_entries(job, markup))

    assert page.locator("img").count() == 0
    expect(page.locator("h2")).to_have_text(markup)
    expect(page.locator(".lossy title")).to_have_text(f"map({markup})")
    expect(page.locator(".records tbody td")).to_have_text(["1", "index 0", repr(markup), markup])


def test_many_large_groups_are_truncated_with_note(run_and_read_entries, oop_sc):
    records = oop_sc.range(3000).map(lambda n: f"{n} {'<' * 900}")
    (entry,) = run_and_read_entries(records.map(raise_error).count, ignore="100%")

    page = html.render_report([entry] * 30)

    assert len(page.encode()) < 5_000_000
    assert "of 3,000 are listed" in page
