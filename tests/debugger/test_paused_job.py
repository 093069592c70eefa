"""Live debugging of a paused job in a real terminal, including the samples' walkthroughs."""

import pytest


def test_tweets_sample_ignores_malformed_records_and_resumes_after_edit(
    project, terminal, copy_sample, edit_file
):
    copy_sample("tweets")
    project.makepyfile(
        test_it="""
        import json, tweets

        def test_it(oop, oop_sc, tmp_path):
            path = tweets.write_tweets(tmp_path / "tweets.json")
            with oop.ignore(max_fraction=0.17, errors=json.JSONDecodeError) as ignored:
                assert sum(tweets.compute_cluster_sizes(oop_sc, path)) == 830
            assert ignored.count == 170
        """
    )
    debugger = terminal("pytest", "--oop-live")
    assert "2 of 830 records failed in map(build_features)" in debugger.wait_for_prompt()
    assert all(tag in debugger.run_command("oop diff") for tag in ("caffè", "東京"))
    assert """<- '{"id": """ in debugger.run_command("oop pipeline")
    edit_file("tweets.py", 'tag.encode("ascii")', "tag.encode()")
    debugger.run_command("oop reload")
    debugger.run_command("oop replay failing")
    assert "Result (2 records)" in debugger.run_command("oop result")
    final_output = debugger.run_until_exit("oop commit")
    assert "1 resumed" in final_output and "170 of 1,000 records were ignored" in final_output
    assert debugger.child.exitstatus == 1


def test_reviews_sample_resumes_after_repair_and_skip(project, terminal, copy_sample):
    copy_sample("reviews")
    project.makepyfile(
        test_it="""
        import reviews

        TREE = ("extreme", {False: ("long", {False: False, True: True}), True: False})

        def test_ignoring(oop, oop_sc):
            with oop.ignore(max_count=4, errors=KeyError) as ignored:
                assert reviews.train_tree(oop_sc, reviews.make_reviews()) == TREE
            oop.debug(ignored)

        def test_live(oop, oop_sc):
            assert reviews.train_tree(oop_sc, reviews.make_reviews()) == TREE
            assert [review["id"] for review in oop.ignored.records] == [150, 151, 390]
        """
    )
    debugger = terminal("pytest", "--oop-live")
    assert "4 of 400 records were ignored" in debugger.wait_for_prompt()
    assert "index 151" in debugger.run_command("oop select 4")
    assert debugger.run_command("p review['id']") == "151"
    assert "4 of 400 records failed" in debugger.run_command("continue")
    output = debugger.run_command("oop repair {**review, 'text': '', 'helpful': False}")
    assert "3 of 400 records failed" in output
    assert "2 of 400 records failed" in debugger.run_command("oop skip")
    assert "1 passed, 1 resumed" in debugger.run_until_exit("oop skip all")


def test_indexer_sample_resumes_after_added_import_without_rerunning_maps(
    project, terminal, copy_sample, edit_file
):
    copy_sample("blocks")
    project.makepyfile(
        test_it="""
        import blocks

        def test_it(oop_sc):
            job = blocks.Indexer(blocks.create_database("index.db"), oop_sc.accumulator(0))
            assert sum(job.run(oop_sc.parallelize(blocks.make_blocks())).values()) == 1200
            assert job.blocks_read.value == 200
        """
    )
    debugger = terminal("pytest", "--oop-live")
    assert "NameError: name 'json' is not defined" in debugger.wait_for_prompt()
    query = "p connection.execute('SELECT count(*) FROM seen').fetchall()"
    assert "`oop connect` creates a proxy for it" in debugger.run_command(query)
    debugger.run_command("oop connect connection")
    assert debugger.run_command(query) == "[(0,)]"
    assert "no such table" in debugger.run_command("p connection.execute('SELECT * FROM nowhere')")
    assert "does not take its records one at a time" in debugger.run_command("oop skip")
    edit_file("blocks.py", "import random", "import json\nimport random")
    assert "1 resumed" in debugger.run_until_exit("oop commit")


FAILING_JOB = """
class Scale:
    def __call__(self, n):
        return 12 // n

def make_adder(k, unused):
    return lambda n: (unused, n + k)[1]

def log_partition(partition, records):
    with open("partitions.log", "a") as log:
        log.write(str(partition))
    return records

def test_it(oop_sc):
    uncaptured = 1
    rdd = oop_sc.parallelize([1, 2, 0, 3], 4).mapPartitionsWithIndex(log_partition)
    rdd = rdd.map(Scale()).map(make_adder(1, 0))
    print("GOT", rdd.map(lambda n: n).map(lambda n: -n).collect())
"""


def apply_fixes(edit_file):
    edit_file(
        "test_it.py",
        "return 12 // n",
        "return self.divide(n)\n\n    def divide(self, n, to=6):\n        return 12 // (n or to)",
    )
    edit_file("test_it.py", "(unused, n + k)[1]", "n + 100 * k")
    edit_file("test_it.py", "lambda n: -n", "lambda n: +n")


@pytest.mark.parametrize(
    ("command", "expected", "executed"),
    [("commit", [-13, -7, 102, -5], "01223"), ("commit all", [112, 106, 102, 104], "00112233")],
)
@pytest.mark.smoke
def test_commit_reruns_only_failed_partition(
    project, terminal, edit_file, command, expected, executed
):
    project.makepyfile(test_it=FAILING_JOB)
    debugger = terminal("pytest", "--oop-live", "-s")
    debugger.wait_for_prompt()
    for old, new, reason in (
        ("lambda n: n)", "lambda n: n + uncaptured)", "was made without uncaptured"),
        ("class Scale:", "class Scale(dict):", "declared differently"),
        (".collect()", ".take(1)", "test_it is running"),
        ("class Scale:", "import absent\nclass Scale:", "ModuleNotFoundError"),
    ):
        edit_file("test_it.py", old, new)
        assert reason in debugger.run_command(f"oop {command}")
        edit_file("test_it.py", new, old)
    apply_fixes(edit_file)
    assert f"GOT {expected}" in debugger.run_until_exit(f"oop {command}")
    assert "".join(sorted((project.path / "partitions.log").read_text())) == executed


def test_job_fails_on_continue_and_does_not_pause_without_terminal(project, terminal):
    project.makepyfile(
        test_it=FAILING_JOB,
        test_expected="""
        import pytest

        def test_raises(oop, oop_sc):
            with oop.raises(ValueError):
                oop_sc.parallelize("x").map(int).count()

        @pytest.mark.xfail
        def test_xfail(oop_sc):
            oop_sc.parallelize("x").map(int).count()
        """,
    )
    debugger = terminal("pytest", "--oop-live")
    assert "ZeroDivisionError" in debugger.wait_for_prompt()
    assert "1 failed, 1 passed, 1 xfailed" in debugger.run_until_exit()
    result = project.run_pytest("--oop-live")
    result.assert_outcomes(failed=1, passed=1, xfailed=1)
    result.stdout.no_fnmatch_line("*(Pdb)*")


def test_commit_resumes_script_that_failed_in_final_merge(project, terminal, edit_file):
    project.makepyfile(
        job="""
        from pytest_oop import Context

        sc = Context("local[2]")
        total = sc.parallelize([1, "2"]).reduce(lambda a, b: a + b)
        print("GOT", total)
        """
    )
    debugger = terminal("pytest_oop", "run", "--live", "job.py")
    debugger.wait_for_prompt()
    edit_file("job.py", "a + b", "a + int(b)")
    assert "the driver has already collected" in debugger.run_command("oop commit all")
    assert "GOT 3" in debugger.run_until_exit("oop commit") and debugger.child.exitstatus == 1


@pytest.mark.spark
def test_commit_on_spark_resubmits_action(project, terminal, edit_file):
    project.makepyfile(
        parsing="def parse_number(text):\n    return int(text)",
        test_it="""
        import parsing
        from pyspark.sql import functions as F

        def test_rdd(oop_spark):
            pairs = oop_spark.sparkContext.parallelize(["1", "x"], 1).keyBy(parsing.parse_number)
            assert sorted(pairs.groupByKey().keys().collect()) == [1, 33]

        def test_udf(oop_spark):
            rows = oop_spark.range(3, numPartitions=1).select(F.udf(lambda n: 6 // n, "long")("id"))
            assert [n for (n,) in rows.collect()] == [2, 6, 3]

        def call_breakpoint(n):
            breakpoint()
            return n

        def test_breakpoint(oop_spark):
            rows = oop_spark.range(7, 8).select(F.udf(call_breakpoint, "long")("id"))
            assert rows.collect() == [(7,)]
        """,
    )
    debugger = terminal("pytest", "--oop-live")
    debugger.wait_for_prompt()
    debugger.run_command("oop replay partition")
    assert debugger.run_command("p text") == "'1'"
    assert "[(1, ['1'])]" in debugger.run_command("oop result")
    edit_file("parsing.py", "int(text)", "int(text, 36)")
    assert "shuffled or cached" in debugger.run_command("oop commit all")
    assert "ZeroDivisionError" in debugger.run_command("oop commit")
    assert "udf(<lambda>)" in debugger.run_command("step") and debugger.run_command("p n") == "0"
    assert "reached the breakpoint in udf(call_breakpoint)" in debugger.run_command("oop repair 3")
    assert debugger.run_command("p n") == "7"
    assert "2 resumed" in debugger.run_until_exit()


def test_skip_and_repair_never_apply_to_valid_record(project, terminal):
    project.makepyfile(
        test_it="""
        def test_it(oop_sc):
            texts = oop_sc.parallelize(["0", "1", "x", "2", "0", "4"], 1)
            numbers = texts.flatMap(lambda text: [int(text)]).filter(lambda n: 12 // n)
            print("GOT", numbers.collect())
        """
    )
    debugger = terminal("pytest", "--oop-live", "-s")
    debugger.wait_for_prompt()
    assert "index 4" in debugger.run_command("oop select 2")
    debugger.run_command("oop repair 6")
    assert "'x'" in debugger.run_command("oop select 2")
    assert "'y'" in debugger.run_command("oop repair 'y'")
    assert "'y'" in debugger.run_command("oop select 2")
    debugger.run_command("oop repair '3'")
    assert "GOT [1, 3, 2, 6, 4]" in debugger.run_until_exit("oop skip")


def test_repair_never_applies_to_different_failing_record(project, terminal, edit_file):
    project.makepyfile(
        prices="def parse_cents(part):\n    return int(part[0])",
        test_it="""
        import prices

        def test_it(oop_sc, tmp_path):
            (tmp_path / "in").write_text("1 n/a 2.5 4")
            parts = oop_sc.textFile(str(tmp_path / "in"), 1).flatMap(str.split).map(str.split)
            cents = parts.map(prices.parse_cents)
            print("GOT", cents.collect(), cents.sum())
            (tmp_path / "in").write_text("1 n/a 3.5 4")
            print("GOT", cents.collect())
        """,
    )
    debugger = terminal("pytest", "--oop-live", "-s")
    debugger.wait_for_prompt()
    debugger.run_command("oop repair ['7']")
    edit_file("prices.py", "int(", "0 if part == ['n/a'] else int(")
    assert "'2.5'" in debugger.run_command("oop commit")
    output = debugger.run_command("oop repair ['2']")
    assert "GOT [1, 0, 2, 4] 7" in output and "'3.5'" in output
    assert "GOT [1, 0, 4]" in debugger.run_until_exit("oop skip")


def test_skip_is_rejected_after_record_has_emitted_output(project, terminal):
    project.makepyfile("""
        def test_it(oop_sc):
            rdd = oop_sc.parallelize(["x", "1 y"], 1)
            for _ in range(6):  # The maximum number that fuse into one loop.
                rdd = rdd.flatMap(lambda text: [text])
            rdd.flatMap(lambda text: (iter([int(n)]) for n in text.split())).count()
    """)
    debugger = terminal("pytest", "--oop-live")
    debugger.wait_for_prompt()
    output = debugger.run_command("oop skip") + debugger.run_command("oop select 2")
    assert "neither ignored nor handled" in output
    assert "has already emitted output" in debugger.run_command("oop skip all")


PRICING_JOB = """
import enum, functools
from rates import RATE

CENTS = RATE * 100
TABLE = {}
TABLE.update(a=1)

class Level(enum.Enum):
    LOW = 1

class Plain:
    def get_bonus(self):
        return 0

class Special(Plain):
    def get_bonus(self):
        return 5

@functools.cache
def get_weight(n):
    return 1

def make_scaler():
    scale = 1
    return lambda n: n * scale

def get_price(n):
    return CENTS * get_weight(n) + Special().get_bonus() + 0 // n

def build_pipeline(rdd):
    return rdd.map(make_scaler()).map(get_price)
"""


def test_edit_is_applied_atomically_or_rejected(project, terminal, edit_file):
    test_source = """
        import job

        def test_it(oop_sc):
            print("GOT", job.build_pipeline(oop_sc.range(2)).collect())
    """
    project.makepyfile(rates="RATE = 1", job=PRICING_JOB, test_it=test_source)
    debugger = terminal("pytest", "--oop-live", "-s")
    debugger.wait_for_prompt()
    for old, new, reason in (
        ("scale = 1", "scale = 9", "make_scaler has already created its closures"),
        ("rdd.map(", "rdd.filter(bool).map(", "build_pipeline has built the pipeline already"),
        ("TABLE = {}", "TABLE = {0: 0}", "this statement used TABLE"),
        ("LOW = 1", "LOW = 5", "the members of Level cannot change"),
    ):
        edit_file("job.py", old, new)
        assert reason in debugger.run_command("oop commit")
        edit_file("job.py", new, old)
    edit_file("rates.py", "1", "2")
    edit_file("job.py", "    def get_bonus(self):\n        return 5", "    pass")
    edit_file("job.py", "    return 1\n", "    return 3\n")
    edit_file("job.py", " + 0 // n", "")
    debugger.run_command("oop reload")
    assert "[600]" in debugger.run_command("oop result")
    assert "GOT [600, 600]" in debugger.run_until_exit("oop commit all")


def test_resume_is_refused_for_resized_input_and_replaced_partial(project, terminal, edit_file):
    project.makefile(".txt", numbers="1\nf\n3")
    project.makepyfile(
        test_it="""
        from functools import partial

        parse = partial(int, base=10)

        def test_it(oop_sc):
            numbers = oop_sc.textFile("numbers.txt").map(parse)
            print("GOT", numbers.map(lambda n: n + 1).map(lambda n: n * 2).collect())
        """
    )
    debugger = terminal("pytest", "--oop-live", "-s")
    debugger.wait_for_prompt()
    edit_file("test_it.py", "base=10", "base=16")
    assert "parse has already been used at test_it.py:6" in debugger.run_command("oop commit all")
    edit_file("test_it.py", "base=16", "base=10")
    edit_file("numbers.txt", "f", "20\n21")
    for command in ("oop commit all", "oop skip"):
        assert "the size of numbers.txt has changed" in debugger.run_command(command)
    edit_file("numbers.txt", "20\n21", "2")
    edit_file("test_it.py", "n + 1).map(lambda n: n * 2", "n * 2).map(lambda n: n + 1")
    assert "GOT [3, 5, 7]" in debugger.run_until_exit("oop commit all")
