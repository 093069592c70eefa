import zipfile

import pytest


@pytest.fixture
def collect_all_outputs(project, monkeypatch):
    """Return a function that runs pytest with every report enabled, then each CLI command.

    The function returns pytest's result and a dict from each output's name to its bytes.
    """

    def run_and_collect(*options):
        output_directory = project.mkdir("out")
        monkeypatch.setenv("GITHUB_ACTIONS", "true")
        monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(output_directory / "summary.md"))
        outputs = {}

        def record_streams(name, result):
            for stream in ("stdout", "stderr"):
                outputs[f"{name} {stream}"] = (project.path / stream).read_bytes()
            assert b"Traceback (most" not in outputs[f"{name} stderr"]
            return result

        flags = "--oop-html=out/run.html", "--oop-json=out/run.json", "--junitxml=out/run.xml"
        result = record_streams("pytest", project.run_pytest("--oop-dir=out", *flags, *options))
        flags = "--html=out/merged.html", "--json=out/merged.json", "--junitxml=out/merged.xml"
        assert record_streams("report", project.run_cli("report", "out", *flags)).ret == 0
        for path in sorted(output_directory.glob("*.oop")):
            show_result = record_streams(
                f"show {path.name}", project.run_cli("show", "--all", "--locals", path)
            )
            assert show_result.ret == 0
            record_streams(f"make-test {path.name}", project.run_cli("make-test", path))
            with zipfile.ZipFile(path) as archive:
                outputs |= {
                    f"{path.name}/{name}": archive.read(name) for name in archive.namelist()
                }
        outputs |= {
            path.name: path.read_bytes()
            for path in output_directory.iterdir()
            if path.suffix != ".oop"
        }
        return result, outputs

    return run_and_collect
