"""Elastic models in the browser: any size, and a scene from the first part of the download."""

import pytest

import splatkit
from tests.methods.elastic.models import made_elastic
from tests.viewer.browser.pages import (
    FRAMING,
    camera_of,
    cloud,
    picture_of,
    rendered,
    saved,
    settle,
)
from tests.viewer.serving import psnr

# Holds a download back after `PART` of it, until `release()` is called.
STALLING = """{
  const real = fetch;
  window.fetch = async (url) => {
    if (!String(url).endsWith(".skz")) return real(url);
    const bytes = new Uint8Array(await (await real(url)).arrayBuffer());
    const cut = Math.floor(bytes.length * PART);
    return new Response(new ReadableStream({ start(stream) {
      stream.enqueue(bytes.slice(0, cut));
      window.release = () => { stream.enqueue(bytes.slice(cut)); stream.close(); };
    } }));
  };
}"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return saved(made_elastic(cloud(3000)), tmp_path_factory.mktemp("elastic") / "model.skz")


@pytest.mark.parametrize("renderer", ["webgpu", "webgl"])
def test_every_size_is_drawn_as_model_at(lab, file, renderer):
    model, url = splatkit.load(file), lab.site.add(file)
    for share in (0.05, 0.7, 0.01, 0.25, 1.0):
        assert psnr(lab.draw(url, renderer=renderer, keep=share), rendered(model.at(share))) > 42


def test_the_page_shows_what_has_arrived_and_then_follows_the_slider(site, open_lasting_page, file):
    model = splatkit.load(file)
    page = open_lasting_page(site.url + "lab.html", device_scale_factor=0.1)
    page.add_init_script(STALLING.replace("PART", "0.6"))
    page.goto(site.show(file, framing=FRAMING))
    page.locator("#count", has_text="1,024 Gaussians").wait_for(state="attached")
    assert page.locator("#brush").is_disabled()
    page.evaluate("release()")
    assert settle(page).locator("#count").inner_text() == "3,000 Gaussians"
    assert page.locator("#items li").count() == 1

    page.evaluate("document.getElementById('panel').hidden = false")
    page.locator("#keep").fill("-1")
    assert page.locator("#count").inner_text() == "300 Gaussians"
    picture = picture_of(page)
    camera = camera_of(page).resized(picture.shape[1], picture.shape[0])
    assert psnr(picture, rendered(model.at(0.1), camera)) > 40

    page.locator("#hold-rate").select_option("30")
    page.evaluate("""() => { app.stage.frameMilliseconds = 100;
        for (let k = 0; k < 3; k++) app.stage.dispatchEvent(new Event("paced")); }""")
    assert page.locator("#count").inner_text() == "95 Gaussians"
    open_lasting_page.check()


@pytest.mark.parametrize(("whole", "fitting"), [(200, 0.15), (50, 0.65), (10, 1)])
def test_the_automatic_size_holds_a_frame_rate(lab, whole, fitting):
    """A frame takes 4 ms and its share of `whole`, on a display of 60 Hz."""
    script = """async (whole) => {
      const governor = new (await import("./src/core/governor.js")).Governor();
      const shares = [0.02];
      for (let frame = 0; frame < 3000; frame++)
        shares.push(governor.next(shares[frame], Math.max(16.7, 4 + whole * shares[frame]), 30));
      return shares.slice(1000);
    }"""
    shares = lab.page.evaluate(script, whole)
    assert 0.8 * fitting < min(shares) <= max(shares) < 1.1 * fitting
