import base64
import select
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest

from common.rpc.address import reserve_port
from support.clips import moving, video, video_part
from support.documents import document_part, numbered
from support.media import data_url, image_part, picture, saved, user


@pytest.fixture(scope="module")
def site():
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            redirects = {"/moved": "/photo", "/loop": "/loop", "/to-file": "file:///nowhere"}
            redirects["/elsewhere"] = f"http://127.0.0.2:{server.other.getsockname()[1]}/"
            bodies = {"/photo": server.photo, "/page": b"<html></html>", "/huge": bytes(5 << 20), "/stall": b"x"}
            self.send_response(302 if self.path in redirects else 200 if self.path in bodies else 404)
            self.send_header("Location", redirects.get(self.path, ""))
            self.end_headers()
            self.wfile.write(bodies.get(self.path, b""))
            if self.path == "/stall":
                finished.wait(60)

        def log_message(self, *_):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        socket.create_server(("127.0.0.2", 0)) as server.other,
    ):
        server.url, server.photo = f"http://127.0.0.1:{server.server_port}", b""
        threading.Thread(target=server.serve_forever).start()
        yield server
        finished.set()
        server.shutdown()


def test_a_url_is_read_again_each_time(cluster, site):
    for seed in (70, 71):
        site.photo = saved(picture(seed))
        assert cluster.tokens(user(image_part(f"{site.url}/moved"))) == cluster.tokens(user(picture(seed)))


def test_a_pdf_by_url_equals_one_in_the_request(cluster, site):
    site.photo = numbered(2, "Link")
    assert cluster.tokens(user(image_part(f"{site.url}/photo"))) == cluster.tokens(user(document_part(site.photo)))


def test_a_private_address_is_not_dialled_even_after_a_redirect(cluster, site):
    port = site.other.getsockname()[1]
    hosts = ("127.0.0.2", "2130706434", "0x7f.2", "[::ffff:127.0.0.2]")
    for url in (f"{site.url}/elsewhere", *(f"http://{host}:{port}/" for host in hosts)):
        assert "--media-networks" in cluster.post(user(image_part(url))).json()["error"]["message"]
    assert select.select([site.other], [], [], 0)[0] == []


def test_a_wrong_type_and_wrapped_base64_are_read_as_the_clean_file(cluster):
    wrapped = "data:text/plain;base64," + base64.encodebytes(saved(picture(72))).decode().replace("\n", "\r\n")
    assert cluster.tokens(user(image_part(wrapped))) == cluster.tokens(user(picture(72)))


@pytest.mark.parametrize(
    "header",
    [
        "data:video/webm;codecs=vp8,opus;base64,",
        'data:video/webm; codecs="vp8, opus"; base64,',
        f"DATA:video/webm;name={quote('録画' * 100)},1.webm;BASE64,",
    ],
    ids=["recorder", "quoted", "long name"],
)
def test_parameters_after_the_type_change_nothing(cluster, header):
    plain = video_part(video(moving(4)))
    url = header + plain["video_url"]["url"].partition(",")[2]
    assert cluster.tokens(user(plain | {"video_url": {"url": url}})) == cluster.tokens(user(plain))


def test_a_long_data_url_with_escapes_is_read_whole(cluster):
    large = picture(75, (900, 700))
    escaped = "data:;base64," + quote(base64.encodebytes(saved(large, "BMP")), safe="")
    assert cluster.tokens(user(image_part(escaped))) == cluster.tokens(user(large))


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (1, 3000)])
def test_tiny_and_thin_images(cluster, size):
    assert len(cluster.tokens(user(picture(73, size)), 2)) == 2


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("{site}/missing", "status 404"),
        ("{site}/page", "not an image"),
        ("{site}/loop", "redirects more than"),
        ("{site}/to-file", "download failed"),
        ("{site}/huge", "--max-media-size"),
        ("{site}/stall", "stalled for 2 s"),
        ("http://127.0.0.1:{closed}/", "download failed"),
        ("file:///nowhere", "--allowed-local-media-path"),
        ("gopher:nowhere", "must start with"),
        ("data:image/png,abc", "must have the form"),
        ("data:image/png;base64,a", "not valid base64"),
        ("data:image/png;base64,<html>", "not valid base64"),
        (data_url(b""), "empty"),
    ],
)
def test_a_bad_url_names_its_part(cluster, site, url, cause):
    response = cluster.post(user(picture(74), "and", image_part(url.format(site=site.url, closed=reserve_port()))))
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "messages[0].content[2]")
    assert cause in error["message"]
