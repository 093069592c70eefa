import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import pytest

from oop_engine import scope
from pytest_oop import Context, Harness

TIMEOUT_SECONDS = 30


class InspectorClient:
    """An HTTP client for the JSON API of one inspector."""

    def __init__(self, url):
        self.url = url
        self.port, self.query = urlsplit(url).port, urlsplit(url).query

    def send_request(self, method, target, headers=(), body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, target, body, dict(headers))
            response = connection.getresponse()
            return response.status, response.read().decode()

    def request_json(self, path, method="GET"):
        status, text = self.send_request(method, f"/api/{path}?{self.query}")
        assert status == 200, text
        return json.loads(text)

    def wait_until(self, condition):
        """Poll the latest job until `condition(job)` is truthy, and return that value."""
        deadline, job = time.monotonic() + TIMEOUT_SECONDS, None
        while time.monotonic() < deadline:
            if jobs := self.request_json("jobs")["jobs"]:
                job = self.request_json(f"jobs/{jobs[-1]['id']}")
                if result := condition(job):
                    return result
            time.sleep(0.03)
        pytest.fail(f"condition not met within {TIMEOUT_SECONDS} s; latest job: {job}")

    def get_latest_job(self):
        return self.wait_until(lambda job: job)

    def wait_for_step(self, name, nonempty_key="id"):
        """Return the step `name` of the latest job once its `nonempty_key` is truthy."""

        def find_step(job):
            return next((s for s in job["steps"] if s["name"] == name and s[nonempty_key]), None)

        return self.wait_until(find_step)

    def set_sampling(self, name, method="PUT"):
        """Start (PUT) or stop (DELETE) sampling the step `name`."""
        self.request_json(f"sampling/{self.wait_for_step(name)['id']}", method)


class InspectorEnvironment:
    """An inspected context that runs a background job until `finish_job` is called."""

    def __init__(self, stack, directory, **options):
        self.oop = stack.enter_context(Harness(inspect=True, **options))
        self.sc = stack.enter_context(Context("local[2]"))
        self.api = InspectorClient(self.oop.inspector_url)
        self.stop_file = directory / "stop"
        self._executor = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(self.stop_file.touch)

    def create_endless_rdd(self):
        """Return a single-partition RDD that counts from 0 until `stop_file` exists."""
        stop_file = self.stop_file

        def generate_numbers(_):
            number = 0
            while not stop_file.exists():
                yield number
                number += 1
                time.sleep(0.001)

        return self.sc.parallelize([0], 1).mapPartitions(generate_numbers)

    def start_job(self, action):
        self._job_future = self._executor.submit(action)

    def finish_job(self):
        self.stop_file.touch()
        return self._job_future.result()


@pytest.fixture(autouse=True)
def suppress_inspector_url(monkeypatch):
    monkeypatch.setattr(scope.get_settings().host, "write_line", lambda line: None)


@pytest.fixture
def create_env(tmp_path):
    with ExitStack() as stack:
        yield lambda **options: InspectorEnvironment(stack, tmp_path, **options)


@pytest.fixture
def env(create_env):
    return create_env()


@pytest.fixture(params=[None, 0], ids=["pool", "inline"])
def any_env(request, create_env):
    return create_env(workers=request.param)
