"""A real nginx in front of some pods. It never retries, so a request sent to the wrong pod is lost."""

import signal
import subprocess

import psutil

from tests.deployment.programs import program
from tests.support.server import free_ports, is_alive, wait_until

_CONFIG = """
daemon off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path unused; uwsgi_temp_path unused; scgi_temp_path unused;
    proxy_http_version 1.1; proxy_buffering off;
    proxy_next_upstream off; grpc_next_upstream off;
    upstream openai_pods {{ {openai} }}
    upstream http_pods {{ {http} }}
    upstream grpc_pods {{ {grpc} }}
    server {{ listen {self.openai_url}; location / {{ proxy_pass http://openai_pods; }} }}
    server {{ listen {self.http_url}; location / {{ proxy_pass http://http_pods; }} }}
    server {{ listen {self.grpc_url} http2; location / {{ grpc_pass grpc://grpc_pods; }} }}
}}
"""


class Balancer:
    def __init__(self, folder, pods):
        self.openai_url, self.http_url, self.grpc_url = (f"127.0.0.1:{port}" for port in free_ports(3))
        self._config = folder / "nginx.conf"
        self._write_config(pods)
        self._process = subprocess.Popen([program("nginx"), "-e", "stderr", "-p", folder, "-c", self._config])

    def __enter__(self):
        wait_until(self._workers)
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()

    def route_to(self, pods):
        """As an ingress controller does when the endpoints change: open requests stay where they are."""
        before = self._workers()
        self._write_config(pods)
        self._process.send_signal(signal.SIGHUP)
        wait_until(lambda: self._workers() - before)

    def _workers(self):
        return {child for child in psutil.Process(self._process.pid).children() if is_alive(child)}

    def _write_config(self, pods):
        upstreams = {
            name: " ".join(f"server {getattr(pod, f'{name}_url')} max_fails=0;" for pod in pods)
            for name in ("openai", "http", "grpc")
        }
        self._config.write_text(_CONFIG.format(self=self, **upstreams))
