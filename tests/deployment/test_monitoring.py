"""Compose's service, scraped by a real Prometheus that is asked every query that we ship."""

import contextlib
import json
import re
import shutil
import subprocess

import httpx
import pytest
import yaml

from tests.deployment.containers import API_KEY, Container, hub_environment, memory_mount, named_ports
from tests.deployment.manifests import CHART, EVERY_OPTION, compose_services, render
from tests.deployment.programs import DOCKER, program
from tests.deployment.traffic import openai_stream
from tests.support.server import free_port, wait_until

pytestmark = pytest.mark.deployment

DASHBOARD = json.loads((DOCKER / "monitoring" / "dashboard.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
(ALERT_GROUP,) = yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())["groups"]


@pytest.fixture(scope="module")
def service(image, tmp_path_factory):
    declared = compose_services(ULLAGE_API_KEY=API_KEY)["ullage"]
    ports = named_ports()
    (tmp_mebibytes,) = re.fullmatch(r"/tmp:exec,mode=1777,size=(\d+)m", *declared["tmpfs"]).groups()
    (volume,) = declared["volumes"]
    with Container(
        image,
        tmp_path_factory.mktemp("service"),
        command=[
            *image.entrypoint,
            *declared["command"],
            "--host=127.0.0.1",
            *(f"--{name}-port={port}" for name, port in ports.items()),
        ],
        environment={name: value for name, value in declared["environment"].items() if value}
        | hub_environment(),
        user=image.user,
        mounts=[
            *memory_mount("/tmp", int(tmp_mebibytes) << 20),
            *memory_mount("/dev/shm", int(declared["shm_size"])),
            *("--bind", image.volume, volume["target"]),
        ],
        ports=ports,
        memory_bytes=int(declared["mem_limit"]),
        cores=1,
    ) as service:
        service.wait_for(lambda: "Ullage is ready." in service.log)
        yield service


@pytest.fixture
def query(service, tmp_path):
    config = (DOCKER / "monitoring" / "prometheus.yaml").read_text()
    (tmp_path / "prometheus.yml").write_text(config.replace("ullage:8002", service.metrics_url))
    shutil.copy(CHART / "files" / "alerts.yaml", tmp_path)
    address = f"127.0.0.1:{free_port()}"

    def samples(expression):
        with contextlib.suppress(httpx.ConnectError):
            url = f"http://{address}/api/v1/query"
            response = httpx.get(url, params={"query": expression}, timeout=30, trust_env=False)
            if response.status_code != 503:
                return [float(found["value"][1]) for found in response.json()["data"]["result"]]
        return []

    command = [program("prometheus"), "--config.file=prometheus.yml", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            yield samples
        finally:
            prometheus.terminate()


def metric_names(expression):
    """Every word of the query that is not a label, a duration, a function or an operator."""
    bare = re.sub(r"\{.*?\}|\[.*?\]|\bby \(.*?\)", " ", expression)
    return set(re.findall(r"\b[a-zA-Z_][\w:]*\b(?![\w:]|\s*\()", bare)) - {"and", "or", "unless"}


def test_the_images_health_check_passes(service, image):
    assert service.execute(*image.health_check).returncode == 0


def test_every_metric_that_is_queried_is_reported(service):
    (autoscaled,) = render(values=EVERY_OPTION)["HorizontalPodAutoscaler"]["spec"]["metrics"]
    variables = [variable for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
    expressions = [
        *PANEL_QUERIES,
        *(variable["query"].rpartition(",")[0] for variable in variables),
        *(rule["expr"] for rule in ALERT_GROUP["rules"]),
        autoscaled["pods"]["metric"]["name"],
    ]
    reported = set(re.findall(r"^([\w:]+)\{", service.metrics_text(), re.MULTILINE))
    for expression in expressions:
        assert set() < metric_names(expression) <= reported, expression
    assert 'code="overloaded"' in service.metrics_text()


def test_every_panel_has_data_and_no_alert_is_raised_on_a_healthy_server(service, query):
    wait_until(lambda: query("ullage_generated_tokens_total"), 120)
    list(openai_stream(service, 8))
    wait_until(lambda: query("rate(vllm:e2e_request_latency_seconds_count[5m]) > 0"), 120)
    for expression in PANEL_QUERIES:
        filled = re.sub(r"\$__\w+", "5m", expression).replace("$job", "ullage").replace("$instance", ".+")
        samples = query(filled)
        assert samples and all(sample >= 0 for sample in samples), expression  # NaN is not
    for rule in ALERT_GROUP["rules"]:
        assert query(rule["expr"]) == [], rule["alert"]
