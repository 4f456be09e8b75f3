"""Two replicas behind nginx, one of them replaced under load."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deployment.balancer import Balancer
from tests.deployment.traffic import PROTOCOLS, openai_stream
from tests.support.server import wait_until

pytestmark = pytest.mark.deployment

SHORT_TOKEN_COUNT = 8
LONG_TOKEN_COUNT = 512
MOST_REQUESTS_PER_CLIENT = 1000
ENDPOINT_LAG_SECONDS = 1.5  # between a pod's deletion and the balancer hearing of it
ANSWERED = "vllm:e2e_request_latency_seconds_count"


def test_replacing_a_replica_under_load_loses_no_request(start_pod, tmp_path):
    old, staying = start_pod(), start_pod()
    old.wait_until_ready()
    staying.wait_until_ready()
    expected = "".join(openai_stream(staying, SHORT_TOKEN_COUNT))
    done = threading.Event()

    def client(protocol):
        answers = []
        while not done.is_set() and len(answers) < MOST_REQUESTS_PER_CLIENT:
            answers.append("".join(protocol(balancer, SHORT_TOKEN_COUNT)))
        assert done.is_set(), "the load ended before the rollout did"
        return answers

    def check_streams_are_open():
        assert old.metric("ullage_running_requests") >= len(PROTOCOLS)

    with Balancer(tmp_path, [old]) as balancer, ThreadPoolExecutor(16) as pool:
        try:
            long_streams = [pool.submit("".join, each(balancer, LONG_TOKEN_COUNT)) for each in PROTOCOLS]
            wait_until(lambda: old.metric("ullage_running_requests") == len(PROTOCOLS))
            balancer.route_to([old, staying])
            clients = [pool.submit(client, protocol) for protocol in PROTOCOLS * 2]
            wait_until(lambda: old.metric(ANSWERED) > 0, 120)

            deletion = pool.submit(old.delete, check_streams_are_open)
            time.sleep(ENDPOINT_LAG_SECONDS)
            balancer.route_to([staying])
            assert deletion.result() == 0

            new = start_pod()  # only now, as with no spare GPU
            new.wait_until_ready()
            balancer.route_to([staying, new])
            wait_until(lambda: new.metric(ANSWERED) >= len(clients), 120)
        finally:
            done.set()
        answers = [answer for each in clients for answer in each.result()]
        (long_answer,) = {stream.result() for stream in long_streams}

    assert set(answers) == {expected}
    assert long_answer.startswith(expected)
    print(f"{len(answers)} short and {len(long_streams)} long streams, none lost")
