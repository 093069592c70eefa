"""The inspector's HTTP server. It reads no request body, and the API's only inputs are integers."""

import json
import re
import secrets
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import parse_qs

from oop_engine.errors import OopError
from pytest_oop.inspector import page
from pytest_oop.inspector.api_responses import (
    ApiResponse,
    build_job_detail,
    build_job_graph,
    build_job_summary,
)
from pytest_oop.inspector.job_registry import JobRegistry
from pytest_oop.inspector.job_status import JobStatus

LOOPBACK_ADDRESS = "127.0.0.1"
_PATH_ID_PATTERN = re.compile(r"(?<=/)[0-9]{1,18}(?=/|$)")


class InspectorServer(ThreadingTCPServer):
    """Serves on the loopback interface. Not an `HTTPServer`, which does a DNS lookup at startup."""

    daemon_threads = True
    # On Windows, SO_REUSEADDR would allow binding a port that is in use.
    allow_reuse_address = sys.platform != "win32"

    def __init__(self, port: int, job_registry: JobRegistry) -> None:
        try:
            super().__init__((LOOPBACK_ADDRESS, port), _InspectorRequestHandler)
        except (OSError, OverflowError) as error:
            raise OopError(
                f"the inspector cannot listen on port {port} ({error}); "
                "choose another port, or omit it to use a free one"
            ) from None
        port = self.server_address[1]
        self.job_registry = job_registry
        self.api_lock = threading.Lock()
        self.token = secrets.token_urlsafe(24)
        self.allowed_hosts = {f"{LOOPBACK_ADDRESS}:{port}", f"localhost:{port}"}
        self.url = f"http://{LOOPBACK_ADDRESS}:{port}/?token={self.token}"
        threading.Thread(
            target=self.serve_forever, args=(0.1,), name="oop-inspector", daemon=True
        ).start()

    def stop_serving(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        """Ignore errors such as a closed connection: a traceback would pollute a test's output."""


class _HttpError(Exception):
    """Ends a request with `status` and a JSON body that contains `reason`."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        self.status, self.reason = status, reason


class _InspectorRequestHandler(BaseHTTPRequestHandler):
    """Serves the page and the API to requests that have a valid Host header and token."""

    server: InspectorServer
    timeout = 10

    def _serve_request(self) -> None:
        path, _, query = self.path.partition("?")
        status = HTTPStatus.OK
        try:
            self._authorize_request(query)
            if (self.command, path) == ("GET", "/"):
                return self._write_response(status, "text/html", page.render_page())
            with self.server.api_lock:
                response = self._route_api_request(path)
        except _HttpError as http_error:
            status, response = http_error.status, {"error": http_error.reason}
        except Exception as error:  # Send only the type, because the message is not redacted.
            status, response = HTTPStatus.INTERNAL_SERVER_ERROR, {"error": type(error).__name__}
        self._write_response(status, "application/json", json.dumps(response))

    do_GET = do_PUT = do_DELETE = do_POST = _serve_request

    def _authorize_request(self, query: str) -> None:
        # Prevent DNS rebinding: a site can resolve its name to this machine, but cannot forge Host.
        hosts = self.headers.get_all("Host", [])
        if len(hosts) != 1 or hosts[0].lower() not in self.server.allowed_hosts:
            raise _HttpError(HTTPStatus.FORBIDDEN, "the Host header is not this server's")
        token = parse_qs(query).get("token", [""])[0]
        if not secrets.compare_digest(token.encode(), self.server.token.encode()):
            raise _HttpError(HTTPStatus.FORBIDDEN, "use the URL that was printed, with its token")

    def _route_api_request(self, path: str) -> ApiResponse:
        job_registry = self.server.job_registry
        path_ids = [*map(int, _PATH_ID_PATTERN.findall(path))]
        match self.command, _PATH_ID_PATTERN.sub("N", path), path_ids:
            case "GET", "/api/jobs", []:
                jobs = job_registry.get_jobs().values()
                return {"jobs": [build_job_summary(job) for job in jobs]}
            case "GET", "/api/jobs/N", [job_id]:
                return build_job_detail(self._get_job(job_id), job_registry.sampled_operator_ids)
            case "GET", "/api/jobs/N/drawing", [job_id]:
                return build_job_graph(self._get_job(job_id))
            case "PUT" | "DELETE", "/api/sampling/N", [step_id]:
                should_sample = self.command == "PUT"
                if should_sample and not any(
                    step_id in job.sampleable_ids for job in job_registry.get_jobs().values()
                ):
                    raise _HttpError(HTTPStatus.NOT_FOUND, f"step {step_id} cannot be sampled")
                job_registry.set_sampling(step_id, should_sample)
                return {"sampling": sorted(job_registry.sampled_operator_ids)}
        raise _HttpError(HTTPStatus.NOT_FOUND, "no API endpoint matches this method and path")

    def _get_job(self, job_id: int) -> JobStatus:
        if job := self.server.job_registry.get_jobs().get(job_id):
            return job
        raise _HttpError(HTTPStatus.NOT_FOUND, f"job {job_id} does not exist or was evicted")

    def _write_response(self, status: HTTPStatus, content_type: str, text: str) -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", page.build_content_security_policy())
        self.send_header("Cache-Control", "no-store")
        self.send_header("Referrer-Policy", "no-referrer")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, because each request line contains the token."""
