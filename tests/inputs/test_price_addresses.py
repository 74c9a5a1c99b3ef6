import datetime
import http.server
import os
import ssl
import subprocess
import threading
import time

import pytest

from evalkit.core.errors import InputError
from evalkit.inputs.downloads import cached_copy
from evalkit.stages.cost.pricing.listings import resolve_offers
from tests.cost.runs import study_of


class Prices(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked += 1
        self.send_response(self.server.status)
        self.send_header("Location", f"http://127.0.0.1:{self.server.server_port}/")
        self.send_header("Content-Length", len(self.server.body))
        self.end_headers()
        self.wfile.write(self.server.body)


@pytest.fixture
def server(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with http.server.HTTPServer(("127.0.0.1", 0), Prices) as served:
        served.socket = context.wrap_socket(served.socket, server_side=True)
        served.asked, served.status, served.body = 0, 200, b"id,price\nbox,10/month\n"
        served.address = f"https://127.0.0.1:{served.server_port}/{tmp_path.name}/prices.csv"
        threading.Thread(target=served.serve_forever, args=(0.01,)).start()
        yield served
        served.shutdown()


def fetched(server):
    return resolve_offers(study_of(offers=["box"], price_lists=[server.address]))


def aged(server):
    os.utime(cached_copy(server.address), (time.time() - 2 * 86_400,) * 2)


def test_a_list_is_fetched_once_a_day_and_dated(server):
    (offer,) = fetched(server).others
    assert (offer.usd_per_month, offer.date, offer.source) == (10, datetime.date.today(), server.address)
    server.body = b"id,price\nbox,12/month\n"
    assert (fetched(server).others[0].usd_per_month, server.asked) == (10, 1)
    aged(server)
    assert fetched(server).others[0].usd_per_month == 12


@pytest.mark.parametrize("fault", [{"status": 503}, {"status": 302}, {"body": b"<html>Sign in</html>"}])
def test_a_bad_answer_leaves_the_earlier_prices_with_their_date(server, fault):
    fetched(server)
    aged(server)
    vars(server).update(fault)
    offers, day = fetched(server), datetime.date.today() - datetime.timedelta(2)
    assert (offers.others[0].usd_per_month, offers.others[0].date) == (10, day) and str(day) in offers.notes[
        0
    ]
    cached_copy(server.address).unlink()
    with pytest.raises(InputError, match="could not be fetched"):
        fetched(server)


def test_an_address_without_tls_is_refused():
    with pytest.raises(InputError, match="https"):
        study_of(offers=["box"], price_lists=["http://127.0.0.1:1/prices.csv"])
