"""Tests of the inspector server's address, authentication and request validation."""

import psutil
import pytest

from oop_engine.errors import OopError
from pytest_oop import Harness
from pytest_oop.inspector import Inspector


def get_listening_addresses():
    connections = psutil.Process().net_connections()
    return {connection.laddr for connection in connections if connection.status == "LISTEN"}


def test_server_listens_on_loopback_only_while_harness_is_open():
    initial_addresses = get_listening_addresses()
    with Harness(inspect=False) as oop:
        assert (get_listening_addresses(), oop.inspector_url) == (initial_addresses, None)
    with Harness(inspect=True) as oop:
        ((address, port),) = get_listening_addresses() - initial_addresses
        assert oop.inspector_url.startswith(f"http://127.0.0.1:{port}/?token=")
        with Harness(inspect=True) as inner:
            assert inner.inspector_url == oop.inspector_url
    assert (address, get_listening_addresses()) == ("127.0.0.1", initial_addresses)


def test_server_rejects_request_without_valid_token(env):
    env.sc.range(2).map(str).collect()
    step_id = env.api.wait_for_step("map(str)")["id"]
    for method, path in (("GET", "/"), ("GET", "/api/jobs/1"), ("PUT", f"/api/sampling/{step_id}")):
        for query in ("", "token=", "token=%C3%A9%FF", env.api.query[:-1], env.api.query + "x"):
            assert env.api.send_request(method, f"{path}?{query}")[0] == 403
    assert not env.api.wait_for_step("map(str)")["sampling"]


def test_server_rejects_foreign_host_header(env):
    port = env.api.port
    invalid_hosts = (f"shop.test:{port}", f"localhost.shop.test:{port}", "127.0.0.1", "")
    statuses = [
        env.api.send_request("GET", f"/api/jobs?{env.api.query}", {"Host": host})[0]
        for host in (f"localhost:{port}", *invalid_hosts)
    ]
    assert statuses == [200, 403, 403, 403, 403]


def test_server_does_not_evaluate_request_content(env):
    env.sc.range(2).map(str).collect()
    code = f"open({str(env.stop_file)!r},'w')"
    source_step_id = env.api.get_latest_job()["steps"][0]["id"]
    for method, path in (
        ("PUT", f"/api/sampling/{code}"),
        ("PUT", f"/api/sampling/{source_step_id}"),
        ("PUT", "/api/sampling/" + "9" * 5000),
        ("POST", "/api/jobs"),
        ("GET", "/api/jobs/0+1"),
        ("GET", "/api/jobs/N"),
        ("GET", "/api/jobs/2"),
        ("GET", "/page/page.js"),
    ):
        status, _ = env.api.send_request(method, f"{path}?{env.api.query}&when={code}", body=code)
        assert status == 404
    assert not env.stop_file.exists()


def test_port_in_use_error_names_port(env):
    with pytest.raises(OopError, match=f"cannot listen on port {env.api.port}"):
        Inspector(env.api.port)
