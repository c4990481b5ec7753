"""Downloads, from a local HTTP server."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

import ad_companion as adc
from ad_companion.app.cli import main
from ad_companion.data.datasets.downloads import fetch_files, get_download_directory
from ad_companion.data.site.schema import Source

CONTENT = b"time,flow\n" + b"".join(b"2024-01-01 %02d:00,%d\n" % (hour, 400 + hour) for hour in range(20))
DIGEST = hashlib.sha256(CONTENT).hexdigest()
STATUS_BY_PATH = {"/absent": 404, "/limited": 429, "/unavailable": 503}
BODY_BY_PATH = {"/truncated": CONTENT[:50], "/corrupt": CONTENT.replace(b"405", b"504")}


class FileRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path = self.server.transient_faults.pop(0) if self.server.transient_faults else self.path
        self.send_response(STATUS_BY_PATH.get(path, 200))
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(BODY_BY_PATH.get(path, CONTENT))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("AD_COMPANION_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), FileRequestHandler) as http_server:
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        http_server.requests = []
        http_server.transient_faults = []
        http_server.retry_delays = []
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=http_server.retry_delays.append))
        threading.Thread(target=http_server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield http_server
        http_server.shutdown()


def make_source(server, url_path, name):
    files = {name: {"path": url_path, "sha256": DIGEST}}
    return Source(credit="a waterworks", licence="CC0", url=server.url, files=files)


def fetch_file(server, url_path, name="plant/a.csv"):
    (path,) = fetch_files(make_source(server, url_path, name), [name])
    return path


def list_downloaded_files():
    return [path for path in get_download_directory().rglob("*") if path.is_file()]


def test_file_is_downloaded_once_after_its_license_is_printed(server, capsys):
    path = fetch_file(server, "valid")
    assert path.read_bytes() == CONTENT
    assert "Licence: CC0" in capsys.readouterr().err
    assert fetch_file(server, "valid") == path
    assert server.requests == ["/valid"]
    assert not capsys.readouterr().err


def test_checksum_mismatch_raises_and_discards_the_file(server):
    with pytest.raises(ValueError, match="pinned checksum"):
        fetch_file(server, "corrupt")
    assert not list_downloaded_files()


@pytest.mark.parametrize("url_path", ["truncated", "absent"])
def test_failed_download_leaves_no_file_and_names_the_data_directory(server, url_path):
    with pytest.raises(OSError, match=r"save it as plant/a\.csv .* AD_COMPANION_DATA"):
        fetch_file(server, url_path)
    assert not list_downloaded_files()
    assert fetch_file(server, "valid").read_bytes() == CONTENT


def test_corrupted_cached_file_is_downloaded_again(server):
    fetch_file(server, "valid").write_bytes(b"corrupted")
    assert fetch_file(server, "valid").read_bytes() == CONTENT


def test_data_directory_takes_precedence_and_is_never_written(server, tmp_path, monkeypatch):
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    monkeypatch.setenv("AD_COMPANION_DATA", str(data_directory))
    fetch_file(server, "valid", "a.csv")
    assert not list(data_directory.iterdir())

    local_path = data_directory / "a.csv"
    local_path.write_bytes(CONTENT)
    assert fetch_file(server, "valid", "a.csv") == local_path

    local_path.write_bytes(CONTENT + b"\n")
    with pytest.raises(ValueError, match="differs from the published file"):
        fetch_file(server, "valid", "a.csv")


@pytest.mark.parametrize("name", ["../a.csv", "/tmp/a.csv", "x/../../a.csv", "C:\\a.csv"])
def test_source_rejects_a_name_outside_the_download_directory(server, name):
    with pytest.raises(ValueError, match="pattern"):
        make_source(server, "valid", name)


def test_site_with_a_source_is_fetched_and_loaded(server, tmp_path):
    site_path = tmp_path / "waterworks.toml"
    site_path.write_text(f"""
        records.main.files = ["a.csv"]
        [source]
        credit = "a waterworks"
        licence = "CC0"
        url = "{server.url}"
        files."a.csv" = {{ path = "valid", sha256 = "{DIGEST}" }}
    """)
    assert main(["data", "fetch", str(site_path)]) == 0
    assert list(adc.load_dataset(site_path).cases[0].test["flow"]) == [416, 417, 418, 419]
    assert server.requests == ["/valid"]


@pytest.mark.parametrize("fault", ["/limited", "/unavailable", "/truncated", "/corrupt"])
def test_transient_fault_is_retried(server, fault):
    server.transient_faults = [fault] * 3
    path = fetch_file(server, "valid")
    assert path.read_bytes() == CONTENT
    assert list_downloaded_files() == [path]
    assert server.retry_delays == [1, 2, 3]


@pytest.mark.parametrize(
    ("url_path", "status"), [("absent", "404 .*Not Found"), ("limited", "429 .*Too Many Requests")]
)
def test_persistent_fault_reports_the_http_status(server, url_path, status):
    with pytest.raises(OSError, match=status):
        fetch_file(server, url_path)
    assert len(server.requests) == 4
