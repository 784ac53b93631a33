"""The page in Firefox and in WebKit, through their WebDrivers, on a virtual screen."""

import base64
import os
import shutil
import subprocess

import pytest

import splatkit
from splatkit.exporting.page import write_page
from tests.viewer.browser.pages import FRAMING, camera_from, cloud, rendered, saved
from tests.viewer.browser.streams import exported, level_of, over
from tests.viewer.serving import pixels_of, psnr

webdriver = pytest.importorskip("selenium.webdriver")
waiting = pytest.importorskip("selenium.webdriver.support.wait")
HAS_STARTED = "return 'splatkit' in window"
LOOK = """const done = arguments[0];
splatkit.then(async ({ stage }) => {
    await stage.idle();
    const reader = new FileReader();
    const notices = [...document.querySelectorAll(".notice")].map((each) => each.textContent);
    reader.onload = () => done({ picture: reader.result, view: stage.view, notices });
    reader.readAsDataURL(await stage.screenshot());
}).catch((error) => done({ notices: [`${error}`, document.body.innerText] }));"""


def program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    return path or pytest.skip(f"needs {names[0]} on PATH")


@pytest.fixture(scope="module")
def environment():
    command = [program("Xvfb"), "-displayfd", "1", "-screen", "0", "800x600x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as screen:
        yield {**os.environ, "DISPLAY": f":{screen.stdout.readline().strip()}"}
        screen.terminate()


@pytest.fixture(scope="module", params=["firefox", "webkit"])
def browser(request, environment):
    if request.param == "firefox":
        options = webdriver.FirefoxOptions()
        options.binary_location = program("firefox", "firefox-esr")
        options.set_preference("webgl.force-enabled", True)  # Also in software.
        service = webdriver.FirefoxService(program("geckodriver"), env=environment)
        driver = webdriver.Firefox(options, service)
    else:
        service = webdriver.WebKitGTKService(program("WebKitWebDriver"), env=environment)
        driver = webdriver.WebKitGTK(service=service)
    with driver:
        driver.set_script_timeout(120)
        driver.set_window_size(500, 400)
        yield driver


def likeness(browser, url, model):
    browser.execute_script("delete window.splatkit")
    browser.get(url)
    # WebKit's driver may return before the page has loaded.
    waiting.WebDriverWait(browser, 60).until(lambda _: browser.execute_script(HAS_STARTED))
    seen = browser.execute_async_script(LOOK)
    assert not seen["notices"]
    picture = pixels_of(base64.b64decode(seen["picture"].partition(",")[2]))
    assert picture.std() > 15
    return psnr(picture, rendered(model, camera_from(seen["view"])))


@pytest.mark.parametrize("suffix", [".ply", ".spz", ".sog"])
def test_the_page(browser, site, suffix, tmp_path):
    path = saved(cloud(200), tmp_path / f"model{suffix}")
    assert likeness(browser, site.show(path, framing=FRAMING), splatkit.load(path)) > 45


@pytest.mark.parametrize("suffix", [".skz", ".sog"])
def test_the_one_file_page(browser, suffix, tmp_path):
    path = saved(cloud(200), tmp_path / f"model{suffix}")
    write_page(tmp_path / "page.html", path)
    assert likeness(browser, (tmp_path / "page.html").as_uri(), splatkit.load(path)) > 45


def test_a_streamed_scene(browser, site, tmp_path):
    index = exported(tmp_path)
    assert likeness(browser, site.show(index, framing=over(0, 0, 3)), level_of(index, 0)) > 45
