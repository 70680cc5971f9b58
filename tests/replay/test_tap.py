"""Chunked responses, which the client stamps at the socket and parses later."""

import itertools
import random
import ssl
import subprocess

import pytest

from tests.replay.test_command import replay, text_of
from tests.replay.wire import DONE, chunk, final, scripted
from tests.support import program, rows

TOKENS = 80
EVENTS = [
    *(chunk(n, "stop" if n == TOKENS else None, content="é😀") for n in range(1, TOKENS + 1)),
    final(TOKENS),
    DONE,
]


def framed(pieces):
    return [b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces]


def recut(pieces, draws):
    """The same bytes, with some pieces joined and others split."""
    whole = b"".join(pieces)
    edges = {edge for edge in itertools.accumulate(map(len, pieces)) if draws.random() < 0.8}
    edges |= {edge - draws.randint(1, 6) for edge in edges if draws.random() < 0.1}
    edges |= {draws.randrange(len(whole)) for _ in range(8)}
    return [whole[start:end] for start, end in itertools.pairwise(sorted({0, *edges, len(whole)}))]


def paced(pieces, pause_s=0.001):
    return [each for piece in pieces for each in (pause_s, piece)]


@pytest.fixture
def tls(workspace):
    key, certificate = workspace.folder / "key.pem", workspace.folder / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1".split()  # noqa: SIM905
    subprocess.run([program("openssl"), *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    workspace.env["SSL_CERT_FILE"] = str(certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


@pytest.mark.parametrize("secure", [False, True], ids=["http", "https"])
def test_any_cut_of_the_events_and_of_their_framing_gives_the_same_tokens(workspace, request, secure):
    def script(body):
        draws = random.Random(text_of(body))
        return paced(recut([*framed(recut(EVENTS, draws)), b"0\r\n\r\n"], draws))

    with scripted(script, chunked=True, tls=request.getfixturevalue("tls") if secure else None) as (url, seen):
        metrics = replay(workspace, url, rows(40), "--concurrency", 4, "--timeout", 30)
    assert (metrics["completed"], metrics["output_tokens"], metrics["approximate"]) == (40, 40 * TOKENS, [])
    # With one token a chunk the two agree only if no chunk was lost.
    assert metrics["itl_mean_ms"] == pytest.approx(metrics["chunk_gap_mean_ms"])
    assert len({each["port"] for each in seen}) == 4


def test_chunks_keep_their_time_of_arrival_though_they_are_parsed_later(workspace):
    events = [chunk(n, "stop" if n == 8 else None, content="a") for n in range(1, 9)]
    with scripted(lambda body: paced([*framed(events), b"0\r\n\r\n"], 0.1), chunked=True) as (url, _):
        metrics = replay(workspace, url, rows(16), "--concurrency", 16)
    # Stamped when parsed, most gaps would be 0.
    assert metrics["chunk_gap_p50_ms"] > 50


@pytest.mark.parametrize(
    "ending", [[None], [b"zz\r\n", None], [b"0\r\n\r\n"]], ids=["closed", "bad framing", "unfinished"]
)
def test_a_response_that_breaks_off_fails_and_the_next_is_unharmed(workspace, ending):
    answers = iter([paced([*framed(EVENTS[:5]), *ending]), paced([*framed(EVENTS), b"0\r\n\r\n"])])
    with scripted(lambda body: next(answers), chunked=True) as (url, _):
        metrics = replay(workspace, url, rows(2), "--timeout", 10)
    assert [metrics[key] for key in ("completed", "failed", "timeouts", "output_tokens")] == [1, 1, 0, TOKENS]
