"""`watch` against pods whose every reading is scripted."""

import itertools
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.contract.server import free_port
from tuner.engine.counters import parse_reading
from tuner.rollout.guardrails import derive
from tuner.rollout.judgement import judge_window
from tuner.rollout.pods import pod_of
from tuner.store.reader import Store

READINGS, WINDOW_S = 11, 0.5


def pod(*, requests=20, tpot_ms=5, accepted=40, refused=0, broken=0, preempted=0, waiting=0, odd=None, restarts=()):
    """A page for each reading. Counts are for an interval, `odd` changes the fifth; a baseline has no `accepted`."""
    usual = {"requests": requests, "tpot_ms": tpot_ms, "accepted": accepted or 0}
    usual |= {"refused": refused, "broken": broken, "preempted": preempted}
    totals, pages = {}, []
    for number in range(READINGS):
        now = usual | (odd or {}) if number == 5 else usual
        growth = {
            'vllm:request_success_total{finished_reason="stop"}': now["requests"],
            'vllm:request_success_total{finished_reason="abort"}': now["requests"],
            'vllm:request_success_total{finished_reason="error"}': now["broken"],
            'http_requests_total{handler="/v1/chat/completions",status="4xx"}': now["refused"],
            'http_requests_total{handler="/v1/models",status="4xx"}': 0 if accepted is None else 50,
            "vllm:request_time_per_output_token_seconds_count": now["requests"],
            "vllm:request_time_per_output_token_seconds_sum": now["requests"] * now["tpot_ms"] / 1000,
            # A step takes longer under healthy speculation.
            "vllm:inter_token_latency_seconds_sum": now["requests"] * (1 if accepted is None else 3),
            "vllm:inter_token_latency_seconds_count": now["requests"],
            "vllm:generation_tokens_total": now["requests"] * 60,
            "vllm:num_preemptions_total": now["preempted"],
        }
        if accepted is not None:
            growth["vllm:spec_decode_num_accepted_tokens_total"] = now["requests"] * now["accepted"]
        totals = {name: 0 if number in restarts else totals.get(name, 9 * step) + step for name, step in growth.items()}
        pages.append("".join(f"{name} {n}\n" for name, n in (totals | {"vllm:num_requests_waiting": waiting}).items()))
    return pages


def baseline(**keys):
    return pod(**{"tpot_ms": 10, "accepted": None} | keys)


def replaced(pages, changes):
    return [changes.get(number, page) for number, page in enumerate(pages)]


def started(pages, times):
    return [f"{page}process_start_time_seconds {time}\n" for page, time in zip(pages, itertools.cycle(times))]


@pytest.fixture
def serve():
    servers = []

    def start(pages):
        """None in place of a page is an HTTP error, and in place of all a closed port."""
        if pages is None:
            return f"127.0.0.1:{free_port()}"
        left = iter(pages)

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                page = next(left) if self.path == "/metrics" else None
                self.send_response(503 if page is None else 200)
                self.end_headers()
                self.wfile.write((page or "").encode())

            def log_message(self, *_):
                pass

        servers.append(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}/metrics"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def arguments(serve, canaries, baselines):
    sides = ["--canary", ",".join(map(serve, canaries))] + [
        w for each in baselines for w in ("--baseline", serve(each))
    ]
    return ["watch", "on", *sides, "--window", WINDOW_S, "--interval", WINDOW_S / (READINGS - 1)]


HOLDS = {
    "healthy": ([pod()], [baseline()]),
    "a twentieth of a very busy baseline's traffic": ([pod(requests=2)], [baseline(), baseline()]),
    "errors that a small baseline can lack": ([pod(requests=95, refused=5)], [baseline(requests=2, tpot_ms=1)]),
    "a counter reset": ([pod(restarts=[4])], [baseline(restarts=[7])]),
    "one slow sample": ([pod(odd={"tpot_ms": 900})], [baseline()]),
    "one burst of errors": ([pod(odd={"refused": 90, "preempted": 90})], [baseline()]),
    "missed scrapes": ([replaced(pod(), {3: None, 10: None})], [baseline()]),
    "pages cut short": ([replaced(pod(), dict.fromkeys((2, 6), "vllm:generation_tokens_total 7\n"))], [baseline()]),
    "errors on both sides": ([pod(refused=3)], [baseline(refused=3)]),
    "a queue on both sides": ([pod(requests=1, waiting=5)], [baseline(requests=1, waiting=5)]),
    "an idle pod among busy ones": ([pod(requests=40), pod(requests=0)], [baseline()]),
    "an idle baseline": ([pod(tpot_ms=50)], [baseline(requests=0)]),
    "an unreachable baseline": ([pod()], [None]),
}
LATENCY_UNJUDGED = {
    "a twentieth of a very busy baseline's traffic",
    "errors that a small baseline can lack",
    "an idle baseline",
    "an unreachable baseline",
}
BREAKS = {
    "slower": ("token_latency", [pod(tpot_ms=12)], [baseline()]),
    "slower, but for its light load": ("token_latency", [pod(requests=2, tpot_ms=45)], [baseline(tpot_ms=20)]),
    "drafts rejected": ("acceptance", [pod(accepted=6)], [baseline()]),
    "no drafts, and an idle baseline": ("acceptance", [pod(accepted=0)], [baseline(requests=0)]),
    "refusals": ("errors", [pod(refused=2)], [baseline()]),
    "error events": ("errors", [pod(broken=2)], [baseline()]),
    "preemptions": ("preemptions", [pod(preempted=2)], [baseline()]),
    "a queue that does not move": ("capacity", [pod(requests=0, waiting=30)], [baseline()]),
    "one pod keeps restarting": ("restarts", [pod(), replaced(pod(restarts=[3, 7]), {2: None, 6: None})], [baseline()]),
    "restarts before any request": ("restarts", [started(pod(requests=0), range(100, 1200, 100))], [baseline()]),
    "never reachable": ("unreachable", [pod(), None], [baseline()]),
    "gone halfway": ("unreachable", [pod()[:5] + [None] * 6], [baseline()]),
    "gone as the window ends": ("unreachable", [pod()[:8] + [None] * 3], [baseline()]),
    "one pod of two has collapsed": ("capacity", [pod(), pod(requests=0, waiting=30)], [baseline()]),
    "not speculating": ("speculation", [baseline(requests=0)], [baseline()]),
}


@pytest.mark.parametrize("case", HOLDS)
def test_it_holds(tuned, serve, case):
    result = tuned.json(*arguments(serve, *HOLDS[case]))
    assert (result["state"], result["reasons"]) == ("holding", [])
    unjudged = [each["name"] for each in result["findings"] if each["met"] is None]
    assert unjudged == (["token_latency"] if case in LATENCY_UNJUDGED else [])
    assert any("missed 2 of the readings" in each for each in result["warnings"]) is (case == "missed scrapes")


@pytest.mark.parametrize("case", BREAKS)
def test_it_rolls_back_and_says_why(tuned, serve, case):
    broken, *sides = BREAKS[case]
    result = tuned.json(*arguments(serve, *sides), status=3)
    assert [each["name"] for each in result["findings"] if each["met"] is False] == [broken]
    assert result["summary"] == f"Roll back: {result['reasons'][0]}."


def test_an_idle_canary_is_not_rolled_back_and_not_praised(tuned, serve):
    sides = [pod(requests=0)], [baseline()]
    assert "too little traffic to judge" in tuned.run(*arguments(serve, *sides)).stdout
    assert tuned.json(*arguments(serve, *sides), "--require-traffic", status=3)["state"] == "idle"


def test_a_load_balancer_is_not_a_pod(tuned, serve):
    done = tuned.run(*arguments(serve, [started(pod(), [100, 500])], [baseline()]), status=2)
    assert "several servers answer here in turn" in done.stderr


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--baseline", "127.0.0.1:1/v1"], "is the canary too"),
        (["--baseline", "ftp://x"], "--baseline: not an HTTP address"),
        (["--baseline", "127.0.0.1:2", "--interval", 200], "--interval"),
    ],
)
def test_bad_arguments(tuned, more, message):
    assert message in tuned.run("watch", "on", "--canary", "127.0.0.1:1", *more, status=2).stderr


@pytest.mark.parametrize(("requests", "waiting", "stalled"), [(0, 1, True), (0, 0, False), (1, 1, False)])
def test_a_pod_with_requests_and_no_tokens_has_stalled(requests, waiting, stalled):
    assert every_15_s(pod(requests=requests, waiting=waiting)).stalled is stalled


@pytest.mark.parametrize(("still", "stalled"), [(2, False), (3, True)])
def test_a_stall_counts_as_the_window_ends(still, stalled):
    pages = pod(waiting=1)
    assert every_15_s(pages[:-still] + [pages[-still]] * still).stalled is stalled


def every_15_s(pages):
    return pod_of("a", [(15 * n, parse_reading(page)) for n, page in enumerate(pages)])


@pytest.mark.parametrize(
    ("ours", "theirs", "met"),
    [
        # Requests in 15 s. The study's loads reach about 90, where a token takes twice as long as alone.
        (pod(requests=2), baseline(requests=80, tpot_ms=18), True),
        (pod(requests=2, tpot_ms=17), baseline(requests=80, tpot_ms=18), False),
        (pod(requests=80, tpot_ms=17), baseline(requests=2), True),
        (pod(tpot_ms=20), baseline(requests=400, tpot_ms=60), None),
        (pod(tpot_ms=90), baseline(requests=400, tpot_ms=60), False),
        (pod(requests=400, tpot_ms=60), baseline(), None),
        (pod(requests=400), baseline(), True),
        (pod(requests=1, odd={"requests": 3, "tpot_ms": 100}), baseline(), None),
    ],
)
def test_latency_is_judged_only_where_the_load_cannot_explain_it(tuned, ours, theirs, met):
    guardrails = derive(Store(str(tuned.database)).study("on"))
    findings = judge_window(guardrails, [every_15_s(ours)], [every_15_s(theirs)]).findings
    assert [each.met for each in findings if each.name == "token_latency"] == [met]
