import json
import socket
import struct
import sys
from contextlib import redirect_stdout
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import splatkit
from splatkit.core.errors import InputError
from splatkit.viewer import access
from splatkit.viewer.access import LOOPBACK, address_of, announce, listen
from splatkit.viewer.guarded_viser import GuardedViser
from splatkit.viewer.web_server import WebServer
from tests.viewer.serving import fetch, showing

ODD_NAME = "a <b>&amp; #1 %41 é?.ply"


def site_of(url):
    return f"http://{urlsplit(url).netloc}"


@pytest.fixture(scope="module")
def folder(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    splatkit.save(splatkit.load(tiny_run), folder / ODD_NAME)
    for name in ("mesh data.bin", "page.html", "private.txt"):
        (folder / name).write_text(name)
    mesh = {"buffers": [{"uri": "mesh%20data.bin"}], "images": [{"uri": "page.html"}]}
    (folder / "mesh.gltf").write_text(json.dumps({"asset": {}} | mesh))
    return folder


@pytest.fixture(scope="module")
def url(folder, tiny_run):
    paths = folder / ODD_NAME, folder / "mesh.gltf", tiny_run, tiny_run / "model.safetensors"
    with showing(*paths, folder / ODD_NAME) as url:
        yield url


def test_each_file_in_the_manifest_arrives_whole(url, folder, tiny_run):
    manifest = json.loads(fetch(url, "/scene.json").body)
    names = [ODD_NAME, "mesh.gltf", "run.ply", "model.safetensors.ply", f"5/{ODD_NAME}"]
    assert [file["name"] for file in manifest["files"]] == names
    assert manifest["server"] == "server/"
    ply = tiny_run / "scene.ply"
    originals = folder / ODD_NAME, folder / "mesh.gltf", ply, ply, folder / ODD_NAME
    for file, original in zip(manifest["files"], originals, strict=True):
        assert fetch(url, f"/{file['url']}").body == original.read_bytes()
    head = fetch(url, "/files/3/run.ply", "HEAD")
    assert (int(head.headers["Content-Length"]), head.body) == (ply.stat().st_size, b"")


def test_a_mesh_brings_the_files_it_names_and_none_is_a_page(url):
    assert fetch(url, "/files/2/mesh%20data.bin").body == b"mesh data.bin"
    headers = fetch(url, "/files/2/page.html").headers
    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["X-Content-Type-Options"] == "nosniff"


@pytest.mark.parametrize(
    "path",
    [
        "/files/",
        "/files/2/private.txt",
        "/files/3/config.toml",
        "/files/2/../2/private.txt",
        "/onnx/../package.json",
        "/onnx/%2e%2e/package.json",
        "/%ff%00",
    ],
)
def test_nothing_else_is_served(url, path):
    assert fetch(url, path).status == 404


@pytest.mark.parametrize("path", ["/", "/scene.json", "/files/3/run.ply", "/server/"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Mode": "no-cors"},
    ],
)
def test_other_sites_are_refused(url, path, headers):
    assert fetch(url, path, **headers).status == 403


@pytest.mark.parametrize(
    "path", ["/", "/scene.json", "/index.html", "/files/3/run.ply", "/server/", "/absent"]
)
def test_nothing_is_answered_without_the_secret(url, path):
    secret = urlsplit(url).path.strip("/")
    for start in "", f"/{secret[:-1]}", f"/{secret}0", f"/x/{secret}", "/%ff":
        for method in "GET", "HEAD":
            response = fetch(site_of(url), f"{start}{path}?{secret}", method)
            assert response.status == 403
            assert secret not in f"{response.headers}{response.body}"


def test_the_secret_is_new_each_time_and_no_header_passes_it_on(url):
    secret = urlsplit(url).path.strip("/")
    with listen(LOOPBACK, 0) as other:
        assert len(secret) == 32 and other.secret != secret and other.secret not in repr(other)
    for path in "/", "/scene.json":
        response = fetch(url, path)
        assert response.headers["Referrer-Policy"] == "no-referrer"
        assert "Set-Cookie" not in response.headers and secret.encode() not in response.body
    assert fetch(url, "").headers["Location"] == f"{secret}/"


@pytest.mark.skipif(sys.platform == "win32", reason="has no such permissions")
def test_other_users_find_the_secret_in_no_file_log_or_command_line(tmp_path, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    output, opened = tmp_path / "job.out", []

    def browser(address):
        (page,) = tmp_path.glob("*.html")
        opened.extend([address, page.stat().st_mode & 0o777, page.read_text()])

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(access.webbrowser, "open", browser)
    monkeypatch.setattr(access, "_BROWSER_START_SECONDS", 0)
    with listen(LOOPBACK, 0) as listener, output.open("w") as file, redirect_stdout(file):
        output.chmod(0o664)
        announce(listener)
        access._open_privately(link := address_of(listener))
    assert output.read_text() == f"Open {link}\n" and output.stat().st_mode & 0o777 == 0o600
    assert listener.secret not in caplog.text + opened[0]
    assert opened[1] == 0o600 and link in opened[2] and list(tmp_path.iterdir()) == [output]


def test_a_link_from_another_site_and_a_forwarded_port_work(url):
    headers = {"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Mode": "navigate", "Host": "localhost:9"}
    response = fetch(url, "/scene.json", **headers)
    assert response.status == 200
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


def test_the_websocket_is_open_to_its_own_page_only():
    import viser

    server = GuardedViser("<i>title")
    options = {"subprotocols": [f"viser-v{viser.__version__}"], "proxy": None}
    with listen(LOOPBACK, 0) as listener, WebServer(listener, LOOPBACK) as web:
        web.offer(server.frame_source)
        url = address_of(listener)
        assert fetch(url).headers["Location"] == "server/"
        assert b"<title>&lt;i&gt;title - splatkit</title>" in fetch(url, "/server/").body
        public = url.replace("http", "ws") + "server"
        with connect(public, origin=site_of(url), **options) as websocket:
            assert isinstance(websocket.recv(30), bytes)
        private = f"ws://{LOOPBACK}:{server.get_port()}/"
        assert fetch(private, "/").status == 403
        for address, origin in (
            (public, "http://other.example"),
            (public.replace(f"{listener.secret}/", ""), site_of(url)),
            (public.replace(listener.secret, "0" * 32), None),
            (private, None),
            (private + listener.secret, None),
        ):
            with pytest.raises(InvalidStatus, match="403"):
                connect(address, origin=origin, **options)
    assert server.request_share_url() is None
    server.stop()


def test_a_dropped_download_is_no_news(url, capsys):
    with socket.create_connection((LOOPBACK, urlsplit(url).port)) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        target = f"{urlsplit(url).path}files/3/run.ply"
        connection.sendall(f"GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    assert fetch(url, "/scene.json").status == 200
    assert capsys.readouterr().err == ""


def test_without_a_model_the_server_view_says_why_there_is_none():
    with showing() as url:
        manifest = json.loads(fetch(url, "/scene.json").body)
        assert (manifest["files"], manifest["server"]) == ([], None)
        response = fetch(url, "/server/")
        assert (response.status, b"given none" in response.body) == (503, True)


def test_a_busy_port_is_passed_over(caplog):
    caplog.set_level("INFO", "splatkit")
    with listen(LOOPBACK, 0) as busy:
        port = busy.getsockname()[1]
        with listen(LOOPBACK, port) as listener:
            assert listener.getsockname()[1] > port
    assert f"Port {port} is not free" in caplog.text


@pytest.mark.parametrize(("host", "port"), [("", 0), ("a\0", 0), (LOOPBACK, -1), (LOOPBACK, 65536)])
def test_a_bad_address_is_bad_input(host, port):
    with pytest.raises(InputError, match="--port" if port else "--host"):
        listen(host, port)


def test_over_ssh_the_command_that_forwards_the_port_is_given(monkeypatch, caplog):
    caplog.set_level("INFO", "splatkit")
    monkeypatch.setenv("SSH_CONNECTION", "set")
    with listen(LOOPBACK, 0) as listener:
        announce(listener)
        port = listener.getsockname()[1]
    assert f"ssh -N -L {port}:127.0.0.1:{port} " in caplog.text
