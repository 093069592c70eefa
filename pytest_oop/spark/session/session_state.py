"""Per-session capture state: the executor bundle, the driver endpoint and job tags."""

import ipaddress
import shutil
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from oop_engine.attached_state import StateKey
from oop_engine.executor.rpc_messages import ACTION_TAG_PATTERN, ACTION_TAG_PROPERTY, DriverAddress
from pytest_oop.spark.internals import sessions
from pytest_oop.spark.internals.sessions import SparkOwner, get_context_or_client
from pytest_oop.spark.session.driver_endpoint import DriverEndpoint, get_or_start_endpoint
from pytest_oop.spark.session.executor_bundle import build_executor_bundle

LOOPBACK_HOST = "127.0.0.1"

_ENDPOINT_KEY = StateKey[DriverEndpoint]("endpoint")
_IS_SAIL_KEY = StateKey[bool]("is_sail")
_setup_lock = threading.RLock()


def get_driver_endpoint(owner: SparkOwner) -> DriverEndpoint | None:
    """Return the endpoint of `owner`, or None if none of its functions has been wrapped yet."""
    return _ENDPOINT_KEY.get(get_context_or_client(owner))


def mark_sail_session(session: SparkOwner) -> None:
    """Mark `session` as an embedded Sail, which runs UDFs in this process and needs no bundle."""
    _IS_SAIL_KEY.set(get_context_or_client(session), True)


def is_sail(owner: SparkOwner) -> bool:
    return bool(_IS_SAIL_KEY.get(get_context_or_client(owner)))


def ensure_driver_endpoint(owner: SparkOwner) -> DriverEndpoint:
    """Return the endpoint of `owner`. The first call also ships the executor bundle if needed."""
    handle = get_context_or_client(owner)
    set_up = _set_up_connect_endpoint if sessions.is_connect(handle) else _set_up_classic_endpoint
    with _setup_lock:
        return _ENDPOINT_KEY.ensure(handle, lambda: set_up(handle))


def ensure_udf_address(owner: SparkOwner) -> DriverAddress:
    """Return the address to pickle with a UDF.

    Sail's tasks see no job tag, so there it also names the innermost action of this thread.
    """
    address = ensure_driver_endpoint(owner).address
    if not is_sail(owner):
        return address
    tags = ACTION_TAG_PATTERN.finditer(" ".join(get_context_or_client(owner).get_tags()))
    return address._replace(sender_action_id=max((int(tag[1]) for tag in tags), default=0))


def _set_up_classic_endpoint(sc: SparkOwner) -> DriverEndpoint:
    is_local = sc.master == "local" or sc.master.startswith("local[")
    if not (is_local and shutil.which(sc.pythonExec) == sys.executable):
        sc.addPyFile(build_executor_bundle())
    conf = sc.getConf()
    host = LOOPBACK_HOST if is_local else conf.get("spark.driver.host", LOOPBACK_HOST)
    bind_address = host if is_local else conf.get("spark.driver.bindAddress", host)
    return get_or_start_endpoint(bind_address, host)


def _set_up_connect_endpoint(client: SparkOwner) -> DriverEndpoint:
    if not is_sail(client):
        _upload_bundle(client)
    host = LOOPBACK_HOST
    with suppress(OSError):
        family, _, _, _, server_address = socket.getaddrinfo(client.host, 1)[0]
        if not ipaddress.ip_address(server_address[0]).is_loopback:
            with socket.socket(family, socket.SOCK_DGRAM) as udp_socket:
                udp_socket.connect(server_address)  # Selects the interface; sends no packet.
                host = udp_socket.getsockname()[0]
    return get_or_start_endpoint(host, host)


def _upload_bundle(client: SparkOwner) -> None:
    """Upload the bundle. A server that has no artifact service is a Sail that the user started."""
    from pyspark.errors import UnsupportedOperationException

    try:
        client.add_artifacts(build_executor_bundle(), pyfile=True, archive=False, file=False)
    except UnsupportedOperationException:
        mark_sail_session(client)


def get_spark_settings(owner: SparkOwner) -> list[tuple[str, str]]:
    """Return the settings of the context and of the session that `owner` belongs to."""
    settings = []
    with suppress(Exception):  # The failed job may have stopped the context.
        if not sessions.is_connect(owner):
            settings += get_context_or_client(owner).getConf().getAll()
        if session := sessions.get_session(owner):
            settings += session.conf.getAll.items()
    return settings


@contextmanager
def apply_job_tag(owner: SparkOwner, tag: str) -> Iterator[None]:
    """Expose `tag` to the tasks of the jobs that this thread starts inside the block."""
    handle = get_context_or_client(owner)
    is_connect = sessions.is_connect(handle)
    if is_connect:
        handle.add_tag(tag)
    elif not sessions.is_stopped(handle):  # Otherwise the job raises Spark's own error.
        handle.setLocalProperty(ACTION_TAG_PROPERTY, tag)
    try:
        yield
    finally:
        with suppress(Exception):  # The failed job may have stopped the context.
            if is_connect:
                handle.remove_tag(tag)
            else:
                handle.setLocalProperty(ACTION_TAG_PROPERTY, None)


@contextmanager
def allow_cancellation(owner: SparkOwner, tag: str) -> Iterator[Callable[[], object]]:
    """Yield a function that cancels the jobs of the block, which `apply_job_tag` gave `tag`."""
    handle = get_context_or_client(owner)
    if sessions.is_connect(handle):
        yield partial(handle.interrupt_tag, tag)
        return
    handle.addJobTag(tag)
    try:
        yield partial(handle.cancelJobsWithTag, tag)
    finally:
        handle.removeJobTag(tag)
