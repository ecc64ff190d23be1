"""Frame times while the page pans and zooms, in headless Chromium with no GPU. Start `mobility serve` first.

python -m benchmarks.serving_page URL [SCREENSHOT.png [TRACE]]
"""

import shutil
import sys
import time

import numpy as np
from playwright.sync_api import sync_playwright

RECORD_FRAMES = "window.times = []; (function tick() { times.push(performance.now()); requestAnimationFrame(tick); })()"
MIDPOINT_SCRIPT = """path => {
    const { x, y } = path.getPointAtLength(0.47 * path.getTotalLength()).matrixTransform(path.getScreenCTM());
    return [x, y];
}"""
ALL_TILES_LOADED = (
    "document.querySelector('.leaflet-tile') && !document.querySelector('.leaflet-tile:not(.leaflet-tile-loaded)')"
)


def fill_in_panels(page, trace):
    page.mouse.click(720, 500)
    page.mouse.click(900, 300)
    page.select_option("#day", "2")
    page.locator("#hour").fill("8")
    page.wait_for_selector("#routes[aria-busy=false]")
    page.check("#closing")
    page.mouse.click(*page.locator("path.likely").evaluate(MIDPOINT_SCRIPT))
    if trace:
        page.set_input_files("#trace", trace)
    if page.is_visible("#trip"):
        page.click("#trip button")
    page.wait_for_timeout(3000)


def main(url, screenshot=None, trace=None):
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        start = time.perf_counter()
        page.goto(url)
        while not page.evaluate(f"Boolean({ALL_TILES_LOADED})"):
            page.wait_for_timeout(50)
        print(f"{page.inner_text('#about')}: drawn {time.perf_counter() - start:.1f} s after the page was requested")
        fill_in_panels(page, trace)
        if screenshot:
            page.screenshot(path=screenshot)
        page.evaluate(RECORD_FRAMES)
        for zoom in (-200, -200, -200, 200, 200, 200):
            page.mouse.move(700, 350)
            page.mouse.wheel(0, zoom)
            page.wait_for_timeout(500)
            page.mouse.down()
            page.mouse.move(700 - zoom, 450, steps=20)
            page.mouse.up()
        frame_times_ms = np.diff(page.evaluate("times"))
    median, p99, worst = np.percentile(frame_times_ms, [50, 99, 100])
    print(f"{len(frame_times_ms)} frames: p50 {median:.0f} ms, p99 {p99:.0f} ms, worst {worst:.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
