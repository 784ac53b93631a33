"""Viewers on threads of this process, and what tests do to their pages."""

import http.client
import io
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import torch
from PIL import Image

from splatkit.viewer.access import LOOPBACK, address_of, listen
from splatkit.viewer.exhibits import open_exhibit
from splatkit.viewer.still import show
from splatkit.viewer.web_server import _pump


@contextmanager
def showing(*paths, mode="browser", scene=None):
    """Yields the URL."""
    ready, stop = threading.Event(), threading.Event()
    exhibits = [open_exhibit(path) for path in paths]
    options = {"scene": scene, "mode": mode, "device": torch.device("cpu")}
    options |= {"on_ready": ready.set, "should_stop": stop.is_set}
    with listen(LOOPBACK, 0) as listener, ThreadPoolExecutor(1) as pool:
        task = pool.submit(show, listener, LOOPBACK, exhibits, **options)
        try:
            until(lambda: ready.is_set() or task.done())
            yield address_of(listener)
        finally:
            stop.set()
            task.result()


class Tunnel:
    """Stands for `ssh -L` to the viewer at `url`. While it is not `is_up`, it hangs up on all."""

    def __init__(self, url):
        self._listener, parts = socket.create_server((LOOPBACK, 0)), urlsplit(url)
        self._port, self._ends, self.is_up = parts.port, [], True
        self.url = f"http://{LOOPBACK}:{self._listener.getsockname()[1]}{parts.path}"
        self.refused = []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_up = False
        for end in self._ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def lead_to(self, url):
        self._port, self.is_up = urlsplit(url).port, True

    def close(self):
        self.cut()
        for end in (self._listener, *self._ends):
            end.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                self._ends.append(near)
                threading.Thread(target=self._carry, args=(near,), daemon=True).start()

    def _carry(self, near):
        with suppress(OSError):
            if not self.is_up:
                self.refused.append(near.recv(4096))
                near.shutdown(socket.SHUT_RDWR)
                return
            self._ends.append(far := socket.create_connection((LOOPBACK, self._port)))
            threading.Thread(target=_pump, args=(far, near), daemon=True).start()
            _pump(near, far)


def fetch(url, path="/", method="GET", **headers):
    """`path` follows that of `url` as it is. Underscores in the headers' names are hyphens."""
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, urlsplit(url).path.rstrip("/") + path, headers=named)
        response = connection.getresponse()
        body = response.read()
        return SimpleNamespace(status=response.status, headers=response.headers, body=body)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def pause(page):
    """Of changes within 50 ms, viser's panel sends only the last."""
    page.evaluate("new Promise(done => setTimeout(done, 60))")


def press(page, name):
    """Without playwright's wait for the page to stand still, which is slow with no GPU."""
    pause(page)
    page.get_by_role("button", name=name).first.dispatch_event("click")


def choose(page, label, option):
    pause(page)
    page.get_by_role("combobox", name=label).evaluate(
        "box => (box.scrollIntoView({block: 'nearest'}), box.click())"
    )
    page.get_by_role("option", name=option, exact=True).dispatch_event("click")


def chosen(page, label):
    return page.get_by_role("combobox", name=label).input_value()


def news(page, words):
    """What the page says of its server, once that has `words` in it."""
    return page.locator("#news", has_text=words).inner_text()


def fact(page, name):
    return page.locator(f'[data-fact="{name}"] td').last


def unfold(page, folder):
    page.get_by_text(folder, exact=True).dispatch_event("click")


def pixels_of(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB")).astype(float)


def canvas_pixels(page):
    return pixels_of(page.screenshot(clip=page.locator("canvas").first.bounding_box()))


def psnr(first, second):
    return 10 * np.log10(255**2 / max(np.mean(np.square(first - second)), 1e-9))
