"""A Ray cluster and an S3 server for the tests. Both listen on loopback and connect to no other address."""

import contextlib
import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

_RAY_HEAD_SCRIPT = """
import sys, ray
context = ray.init("local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
                   object_store_memory=80 << 20, _temp_dir=sys.argv[1], logging_level="error", log_to_driver=False)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def start_ray_cluster():
    """Start a cluster. Yield its address and the environment variables for a process that joins it."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as temporary_directory:  # A socket's path must be short.
        # Without this file, Ray queries the cloud metadata addresses, even with usage reporting off.
        Path(temporary_directory, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        env = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Use loopback as the node's address, instead of discovering one.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [sys.executable, "-c", _RAY_HEAD_SCRIPT, temporary_directory],
            env=os.environ | env | {"HOME": temporary_directory},
            **pipes,
        ) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, env


@contextlib.contextmanager
def reserve_closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


class MockS3Server:
    """moto's server, with a request log. It returns an error for the requests that `should_reject` selects."""

    SECRET = "dummy-secret-for-the-tests"

    def __init__(self):
        self.requests = []
        self.should_reject = lambda method, path: False

    @property
    def downloaded_bytes(self):
        return sum(size for method, _, size in self.requests if method == "GET")

    @contextlib.contextmanager
    def run_server(self):
        """Start the server, and yield the environment variables for its clients."""
        from moto.server import create_backend_app
        from werkzeug.serving import make_server
        from werkzeug.wrappers import Request, Response

        backend = create_backend_app("s3")

        @Request.application
        def handle_request(request):
            if self.should_reject(request.method, request.path):
                return Response(f"<Error><Code>AccessDenied</Code><Message>No: {self.SECRET}</Message></Error>", 403)
            response = Response.from_app(backend, request.environ, buffered=True)
            self.requests.append((request.method, request.path, len(response.get_data())))
            return response

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, handle_request, threaded=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
                "AWS_ACCESS_KEY_ID": "dummy-key",
                "AWS_SECRET_ACCESS_KEY": self.SECRET,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                "NO_PROXY": "127.0.0.1",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.shutdown()
