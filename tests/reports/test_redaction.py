"""Redaction: no planted secret appears in any byte that is written or printed."""

import dataclasses
import json
import re
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oop_engine.redaction.secret_masker import SecretMasker
from pytest_oop import Harness, JobFailed, load

SECRET_PATTERN = re.compile(rb"planted[A-Za-z]+7")

UPSTREAM = """
def make_enricher(api_token):
    def enrich(record, db_password="plantedUpstreamDefault7"):
        connection = dict(passwd="plantedUpstreamConstant7")
        return record if api_token and connection else None
    return enrich
"""

PIPELINE = """
import collections, dataclasses, os, threading, types
from upstream import make_enricher

def make_value(label):  # Built at run time, so that only the variable name marks it as secret.
    return "planted" + label + "7"

@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    password: str = dataclasses.field(repr=False)

class Client:
    def __init__(self):
        self.settings = {"db": [types.SimpleNamespace(client_secret=make_value("Nested"))]}
        self.lock = threading.Lock()

class LoginError(Exception):
    def __init__(self, message, access_token):
        super().__init__(message)
        self.access_token = access_token

Login = collections.namedtuple("Login", "user password")
AWS_SECRET_ACCESS_KEY = make_value("Global")
# password = "plantedComment7"

def make_checker(auth_token):
    def check(record):
        password = make_value("Local")
        header = "Token " + password
        encoded = password.encode("utf-16-le")
        client, slotted = Client(), Slotted(make_value("Slot"))
        login = Login("me", make_value("Tuple"))
        url = f"postgres://me:{make_value('Url')}@db/votes"
        headers = [("Authorization", make_value("Header")), ["X-Api-Key", make_value("Pair")]]
        command = ["mysql", "--password", make_value("Argument")]
        huge = {"secret": make_value("Huge"), "rest": "x" * 2_000_000}
        plain = os.environ["WAREHOUSE_TOKEN"]
        key, tokens = "innocent-key", ["innocent-token"]
        try:
            raise OSError(f"cannot log in with password={make_value('Cause')}")
        except OSError as cause:
            error = LoginError(
                f"{plain} {auth_token} apikey={make_value('Message')}", make_value("Attribute")
            )
            error.add_note(f"secret: {make_value('Note')}")
            print("connecting with", password, plain)
            raise error if dict(api_key="plantedSourceLine7") else None from cause
    return check

def run(sc):
    records = [{"user": "innocent-user", "password": make_value("Record")}]
    records += [make_json_line(), {"inner": Login("you", make_value("InRecord"))}]
    rdd = sc.parallelize([*records, {"passphrase": make_value("Neighbour"), "skip": 1}], 1)
    rdd = rdd.map(make_enricher(make_value("UpstreamClosure"))).filter(lambda r: "skip" not in r)
    rdd.map(make_checker(make_value("Closure"))).collect()

def make_json_line():
    return '{"token": "%s"}' % make_value("Json")
"""

TESTS = """
import pipeline, pytest

@pytest.fixture
def db_password():
    return pipeline.make_value("Fixture")

def test_failed(oop_sc, db_password):
    alias = [db_password]
    pipeline.run(oop_sc)

def test_wrapped(oop_sc):
    try:
        pipeline.run(oop_sc)
    except Exception as error:
        raise RuntimeError(f"{error.__cause__} token={pipeline.make_value('Wrapper')}") from error

def test_ignored(oop, oop_sc, capfd):
    with oop.ignore(max_count=9) as ignored:
        pipeline.run(oop_sc)
    assert ignored.records[0]["password"] == pipeline.make_value("Record")
"""


def find_leaks(pattern, outputs):
    """Return each match of `pattern` in `outputs`, mapped to the first output that has it."""
    leaks = {}
    for name, data in outputs.items():
        for secret in pattern.findall(data.replace(b"\0", b"")):
            leaks.setdefault(secret.decode(), name)
    return leaks


@pytest.mark.parametrize(
    "options",
    [[], ["--tb=long", "--showlocals", "-vv"], ["--tb=native", "--oop-workers=0"]],
    ids=["default", "verbose", "native"],
)
def test_no_secret_is_written_or_printed(project, collect_all_outputs, monkeypatch, options):
    monkeypatch.setenv("WAREHOUSE_TOKEN", "plantedEnvironment7")
    project.makepyfile(upstream=UPSTREAM, pipeline=PIPELINE, test_leaks=TESTS)

    result, outputs = collect_all_outputs(*options)

    result.assert_outcomes(failed=2, passed=1)
    assert find_leaks(SECRET_PATTERN, outputs) == {}
    for non_secret in (b"innocent-user", b"innocent-key", b"innocent-token", b"postgres://me:"):
        assert non_secret in outputs["run.html"]


def test_oop_redact_adds_names_and_patterns(project, collect_all_outputs):
    project.makeini("[pytest]\noop_redact =\n    tax_code\n    IT\\d{6}")
    project.makepyfile(
        """
        def test_it(oop_sc):
            record = {"taxCode": "planted" + "Name7", "memo": f"pay IT{123 * 1001}", "n": "kept"}
            oop_sc.parallelize([record]).map(lambda r: int(r["taxCode"] + r["memo"])).collect()
        """
    )

    _, outputs = collect_all_outputs("--showlocals")

    assert find_leaks(re.compile(rb"plantedName7|IT123123"), outputs) == {}
    assert b"'memo': 'pay <redacted>', 'n': 'kept'" in outputs["pytest stdout"]


PERSONAL_DATA_JOB = """
from pytest_oop import Harness

def parse(line):
    name = line.split()[0]
    print("parsing", line)
    raise KeyError(name)

def parse_people(sc):
    return sc.parallelize(["plantedPerson7 Lazio"]).map(parse)
"""


def test_hide_mode_retains_only_origins_types_and_counts(project, collect_all_outputs):
    project.makepyfile(
        PERSONAL_DATA_JOB
        + """
def test_failed(oop_sc):
    lines = parse_people(oop_sc)
    lines.collect()

def test_wrapped(oop_sc):
    try:
        parse_people(oop_sc).collect()
    except Exception as error:
        raise RuntimeError("no totals") from error

def test_ignored(oop, oop_sc, capfd):
    with oop.ignore(max_count=1):
        parse_people(oop_sc).collect()
"""
    )

    _, outputs = collect_all_outputs("--oop-records=hide", "--showlocals", "--tb=long")

    assert find_leaks(SECRET_PATTERN, outputs) == {}
    (group,) = json.loads(outputs["run.json"])["entries"][0]["groups"]
    (record,) = group["records"]
    assert (group["count"], group["errors"][0]["type"]) == (1, "KeyError")
    assert (record["origin"], record["type"], record["text"]) == ({"index": 0}, "str", "<hidden>")


@pytest.mark.parametrize("setting", ["records='hide'", r"redact=[r'planted\w+']"])
def test_nested_harness_rules_apply_after_it_closes(project, collect_all_outputs, setting):
    project.makepyfile(
        PERSONAL_DATA_JOB
        + f"""
def test_failed(oop_sc):
    with Harness({setting}):
        parse_people(oop_sc).collect()

def test_ignored(oop_sc, capfd):
    with Harness({setting}, ignore="1"):
        parse_people(oop_sc).collect()
"""
    )

    result, outputs = collect_all_outputs()

    result.assert_outcomes(failed=1, passed=1)
    assert find_leaks(SECRET_PATTERN, outputs) == {}


CONTAINER_DEFINITIONS = """
import collections, functools, io, json, os, urllib.parse
import numpy, pandas, pyarrow
from pyspark.sql import Row

class Columns(collections.abc.Mapping):
    def __init__(self, **items): self.names, self.cells = list(items), list(items.values())
    def __getitem__(self, name): return self.cells[self.names.index(name)]
    def __iter__(self): return iter(self.names)
    def __len__(self): return len(self.names)

def connect(host, password): pass
"""


@pytest.mark.parametrize(
    "expression",
    [
        "Row(password=it)",
        "Columns(token=it)",
        "functools.partial(connect, 'db', it)",
        "type('Settings', (), {'API_KEY': it})",
        "io.BytesIO(f'password: {it}'.encode())",
        "urllib.parse.urlparse(f'https://me:{it}@db')",
        "numpy.array([(it, 1)], [('password', 'U20'), ('age', 'i4')])",
        "pandas.Series({'user': 'me', 'password': it})",
        "pyarrow.array([{'password': it}])",
        "[('spark.hadoop.fs.s3a.secret.key', it)]",
        "f'Driver=x;UID=me;PWD={it};'",
        "f'<password>{it}</password>'",
        "f'mysql --password {it}'",
        "f'CREATE USER me WITH PASSWORD {it!r}'",
        "json.dumps([os.environ['QUOTED_SECRET']])",
        "' '.join(f'token={it}{n}' for n in range(500))",
        "'token=' * 50_000 + it",
        "f'postgresql://me:%40{it}@db'",
        "f'postgresql://me:${it}@db'",
        "f'Driver={{x}};Pwd={{{it}}};'",
        "f'jdbc:oracle:thin:me/{it}@db'",
        "f'Authorization: Token {it}'",
        "f'authorization: bearer {it}'",
        "f'Cookie: theme=dark; sessionid={it}'",
        "f'password=a&{it}'",
        "json.dumps({'auth': ['me', it]})",
        "{'user': 'me', 'pass': it}",
        "{'API_TOKEN_V2': it}",
        "{'access_tokens': [it]}",
        "{'token_value': it}",
        "str({'credentials': {'owner': 'O\\x27Brien', 'value': it}})",
        "pandas.DataFrame({'day': [1], 'token': [it], 'n': [2]}).set_index(['day', 'token'])",
        "pandas.DataFrame({'age': [1], 'password': [it]}).set_index('password')",
        "json.dumps({'user': 'me', 'password': it}).replace('\"', '\"\"')",
        "json.dumps(json.dumps(json.dumps({'password': 'a\"' + it})))",
        "json.dumps({'credentials': {'user': 'me', 'keys': [{'S': '}' + it}]}})",
        "json.dumps({'headers': [['X-Api-Key', it]]})",
        "{'name': 'DB_PASSWORD', 'value': it}",
        "json.dumps([{'name': 'Authorization', 'value': it}])",
        "f'db:\\n  password: >-\\n    first\\n\\n    {it}\\n  host: db'",
        "f'GET /login?next=%2Fa%3Ftoken%3D{it}'",
        "'\"token\": [' * 2_000 + json.dumps(it)",
    ],
)
def test_secret_is_redacted_in_every_container_type(
    run_and_read_entries, oop_sc, monkeypatch, expression
):
    monkeypatch.setenv("QUOTED_SECRET", 'é"planted' + "Quoted7")
    exec(CONTAINER_DEFINITIONS, namespace := {"it": "planted" + "Held7", "__name__": "containers"})
    job = oop_sc.parallelize([eval(expression, namespace)]).map(divmod).collect

    (entry,) = run_and_read_entries(job, workers=0)

    with zipfile.ZipFile(entry.artifact) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    assert find_leaks(re.compile(rb"planted(?:Held|Quoted)7"), contents) == {}
    assert entry.manifest.groups[0].failed_records[0].record.text


@pytest.mark.parametrize(
    "line",
    [
        "post(url, auth=('me', IT))",
        "password = os.environ.get('LOGIN') or IT",
        "password = os.getenv('LOGIN', IT)",
        "login = os.getenv('DB_PASSWORD', default=IT)",
        "é = 1; self.password = SecretStr(IT)",
        "password: str = field(default=IT, repr=False)",
        "api_keys = ['other', IT]",
        "parser.add_argument('--password', default=IT)",
        "private_key = ('first'\n    IT)",
        "conf.set(\n    'fs.s3a.secret.key',\n    IT,\n)",
        "os.environ['STRIPE_KEY'] = IT",
        "password, (user, port) = IT, ('me', 1)",
        "*_, (token, user) = 1, 2, (IT, 'me')",
        "login = password = fallback_value = IT",
        "password = prefix + IT + suffix",
        "password = '%s!' % IT",
        "password = tIT",
        "password = override or t'{prefix}opaque{suffix}'",
        "password = override or (f'{prefix}opaque'\n    f'{suffix}' 'opaque')",
        "def connect(host, password=override or IT): pass",
        "for password, user in [(IT, 'me')]: pass",
        "mark.parametrize('user, password', [('me', IT)])",
    ],
)
def test_literal_bound_to_secret_name_is_masked_in_source(line):
    masked = SecretMasker().mask_text(line.replace("IT", "'opaque'"), is_source=True)
    assert "opaque" not in masked and len(masked.splitlines()) == len(line.splitlines())
    compile(masked, "source", "exec")


@pytest.mark.parametrize(
    "line",
    [
        "password = secrets.get(scope='production', key='warehouse')",
        "password = row['third'].split('||')[0]",
        "url = f'postgres://me:{password}@db;Pwd={password}'",
        "frame.drop('password', 'other', 'third')",
        "frame.select('password', 'other').withColumnRenamed('password', 'digest')",
    ],
)
def test_source_that_only_references_secret_is_unchanged(line):
    assert SecretMasker().mask_text(line, is_source=True) == line


SECRET_SOURCE_TESTS = """
import dataclasses, logging, os, threading, urllib.parse, warnings
import pytest, settings
from pytest_oop import Context, JobFailed, SparkConf

def make_value(label):
    return "planted" + label + "7"

def login(word):
    raise ValueError("rejected " + word)

def run_failing_job(sc, label):
    sc.parallelize([{"password": make_value(label)}]).map(lambda r: login(r["password"])).collect()

@pytest.fixture
def config():
    return {"password": make_value("Cut") * 30, "auth": ("me", make_value("Pair"))}

def test_settings(oop_sc, config):
    oop_sc.range(1).map(lambda n: login(settings.DB_PASSWORD + settings.Live.API_KEY)).collect()

def test_url(oop_sc):
    parse = urllib.parse.urlparse
    oop_sc.range(1).map(lambda n: login(parse(os.environ["DATABASE_URL"]).password)).collect()

def test_worker_environment():
    with Context("local[1]", environment={"FEED_TOKEN": make_value("Worker")}) as sc:
        sc.range(1).map(lambda n: login(os.environ["FEED_TOKEN"])).collect()

def test_spark_conf():
    with Context(conf=SparkConf().set("spark.hadoop.fs.s3a.secret.key", make_value("Conf"))) as sc:
        sc.parallelize([sc.getConf().get("spark.hadoop.fs.s3a.secret.key")]).map(login).collect()

def test_caller_variable(oop_sc):
    password = make_value("Caller")
    oop_sc.parallelize([password]).map(login).collect()

def test_ignored(oop, oop_sc):
    with oop.ignore(max_count=1) as ignored:
        run_failing_job(oop_sc, "Ignored")
    assert ignored.records == []

def test_expected(oop, oop_sc):
    with oop.raises() as failed:
        run_failing_job(oop_sc, "Expected")
    assert failed.records == []

def test_logged(oop_sc):
    try:
        run_failing_job(oop_sc, "Logged")
    except JobFailed:
        logging.exception("no totals")
    assert False

def test_unpicklable(oop_sc, config):
    lock = threading.Lock()
    oop_sc.range(1).map(lambda n: lock).collect()

def test_thread(oop_sc):
    thread = threading.Thread(target=run_failing_job, args=[oop_sc, "Thread"])
    thread.start()
    thread.join()

@pytest.mark.xfail
def test_xfail(oop_sc):
    run_failing_job(oop_sc, "Known")

def test_subtest(oop_sc, subtests):
    text = make_value("Subtest")
    with subtests.test(f"login with {text}", word=text, api_key=make_value("Heading")):
        print(text)
        logging.warning(text)
        run_failing_job(oop_sc, "Subtest")

@pytest.mark.oop_inline
def test_many_jobs(oop, oop_sc, record_property):
    for label in ["First"] + ["Later"] * 51:
        with oop.raises():
            oop_sc.parallelize([{"token": make_value(label)}], 1).map(int).collect()
    print(make_value("First"))
    record_property("first", make_value("First"))

def split_words(text):
    return [token for token in text.split()]

def test_token_name_also_used_in_loop(oop_sc):
    oop_sc.range(1).map(lambda n: login(token := make_value("Token"))).collect()

def test_azure(oop_sc, monkeypatch):
    monkeypatch.setenv("COSMOS_PRIMARY_KEY", make_value("Azure"))
    oop_sc.range(1).map(lambda n: login(os.environ["COSMOS_PRIMARY_KEY"])).collect()
"""


def test_secret_is_redacted_for_every_source_and_test_outcome(
    project, collect_all_outputs, monkeypatch
):
    monkeypatch.setenv("DATABASE_URL", "postgres://me:plantedUrl7@db/votes")
    settings = "DB_PASSWORD = 'plantedModule7'\nclass Live: API_KEY = 'plantedClass7'"
    project.makepyfile(settings=settings, test_leaks=SECRET_SOURCE_TESTS)

    result, outputs = collect_all_outputs("--xfail-tb", "-rA")

    result.assert_outcomes(failed=13, passed=2, xfailed=1)
    assert find_leaks(SECRET_PATTERN, outputs) == {}


def test_script_without_harness_prints_redacted_cause(project):
    project.makepyfile(
        settings="",
        leaks=SECRET_SOURCE_TESTS,
        job="from leaks import *\nrun_failing_job(Context(), 'Job')",
    )
    stderr = str(project.runpython("job.py").stderr)
    assert "rejected <redacted>" in stderr and "plantedJob7" not in stderr


def test_non_secret_values_with_secret_like_names_are_shown(oop_sc, monkeypatch):
    def parse_numbers(record):
        for token in record["user_id"].split():
            yield float(token)

    monkeypatch.setenv("PARTITION_KEY", "user_id")
    token = "OATMEAL".lower()
    records = oop_sc.parallelize([{"user_id": "1 12,50", "cookie": token, "pass": "n/a"}])
    with Harness(redact=["!cookie"]), pytest.raises(JobFailed) as caught:
        records.flatMap(parse_numbers).collect()
    assert repr(caught.value.failures.records[0]) in str(caught.value)


def test_replay_runs_code_with_secret_field_name(run_and_read_entries, oop_sc):
    @dataclasses.dataclass
    class Login:
        password: str
        user: str

    def greet(name):
        raise KeyError(dataclasses.asdict(Login(password=None, user=name)))

    (entry,) = run_and_read_entries(oop_sc.parallelize(["ada"]).map(greet).collect)

    with pytest.raises(KeyError, match=r"\{'password': None, 'user': 'ada'}"):
        load(entry.artifact).groups[0].replay()


def test_secret_table_columns_are_redacted(run_and_read_entries, oop_sc):
    import pandas
    import pyarrow

    columns = {"user": ["me"], "password": ["planted" + "Cell7"]}
    tables = [pandas.DataFrame(columns), pyarrow.table(columns)]

    (entry,) = run_and_read_entries(oop_sc.parallelize(tables, 1).map(int).collect, workers=0)

    frame, table = load(entry.artifact).records
    assert frame.to_dict("list") == table.to_pydict() == {**columns, "password": ["<redacted>"]}


@pytest.mark.parametrize(
    "name", ["password", "DB_PASS", "apiKey", "x-auth-token", "client_secret", "PRIVATE_KEY"]
)
def test_is_secret_name_accepts_credential_names(name):
    assert SecretMasker().is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    [
        *("key", "tokens", "sort_key", "author", "token_count", "secretary", "password_file"),
        "fs.s3a.aws.credentials.provider",
    ],
)
def test_is_secret_name_rejects_ordinary_names(name):
    assert not SecretMasker().is_secret_name(name)


QUOTING_FUNCTIONS = [
    str,
    json.dumps,
    lambda text: json.dumps(json.dumps(text)),
    lambda text: text.replace('"', '""'),
]


@settings(derandomize=True, database=None, deadline=None)
@given(st.text('ab"\\}],: '), st.sampled_from(QUOTING_FUNCTIONS))
def test_only_secret_is_masked_in_json_with_any_quoting(noise, quote):
    def encode_login(password):
        return quote(json.dumps({"auth": {"S": [password]}, "user": "ada"}))

    assert SecretMasker().mask_text(encode_login(f"opaque{noise}")) == encode_login("<redacted>")
