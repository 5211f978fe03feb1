import os
import shutil
import signal
import sys
from functools import partial

import pytest

import selfrec
from selfrec import UsageError
from tests.runner.helpers import assert_same_run

pytestmark = pytest.mark.slow
PLAY = ["play", "mirror", "--model", "scripted:marker", "--games", "32", "--turns", "2"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def slurm_is_on():
    return bool(os.environ.get("SELFREC_TEST_SLURM") and shutil.which("sbatch"))


CLUSTERS = [
    "local",
    pytest.param(
        "slurm", marks=pytest.mark.skipif(not slurm_is_on(), reason="set SELFREC_TEST_SLURM=1")
    ),
]


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.long
def test_a_submitted_command_gives_the_run_of_one_process(cluster, cli, tmp_path):
    options = ["--cluster", cluster, "--shards", 2, "--cpus", 1, "--wait", "--json"]
    submitted = cli("submit", *options, "--", *PLAY, "--out", "run")
    assert len(submitted["jobs"]) == 2
    cli(*PLAY, "--out", "whole")
    assert_same_run(selfrec.open_run("run"), selfrec.open_run("whole"))
    assert not list((tmp_path / "run").rglob("*.pkl"))


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_a_job_that_is_preempted_is_requeued(cluster, tmp_path):
    def work(shard):
        with (tmp_path / "starts").open("a") as starts:
            print(shard, file=starts)
        if (tmp_path / "starts").read_text().count(shard) == 1:
            signal.raise_signal(signal.SIGUSR2)  # As the scheduler does.
            raise AssertionError("The signal did not end the job.")

    selfrec.submit(work, shards=1, cluster=cluster, cpus=1).wait()
    assert (tmp_path / "starts").read_text().split() == ["0/1", "0/1"]


def test_a_failed_shard_is_named_with_its_cause_and_log():
    def work(shard):
        if shard == "1/2":
            raise UsageError("Out of luck.")

    with pytest.raises(UsageError, match=r"1 of 2 .*\n  shard 1/2: Out of luck. \(log: .*\.err\)"):
        selfrec.submit(work, shards=2, cluster="local").wait()


def test_local_shards_get_their_own_cards_and_share_of_threads(monkeypatch, tmp_path):
    def work(shard):
        seen = os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]
        (tmp_path / shard[0]).write_text(" ".join(seen))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    submit = partial(selfrec.submit, work, cluster="local", gpus=1, cpus=3)
    submit(shards=2).wait()
    assert [(tmp_path / name).read_text() for name in "01"] == ["4 3", "6 3"]
    with pytest.raises(UsageError, match="need 3 GPUs, and 2 are visible"):
        submit(shards=3)


@pytest.fixture
def sbatch(tmp_path, monkeypatch):
    """Stands in for SLURM's commands. `sbatch` runs the given lines of shell."""

    def install(script):
        for name in ("sbatch", "srun"):
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return install


def test_slurm_gets_one_array_with_the_resources_and_no_key(sbatch, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    sbatch("echo Submitted batch job 7")
    options = "--shards 3 --gpus 1 --memory-gb 1.5 --minutes 60 --sbatch partition=gpu --json"
    assert cli("submit", *options.split(), "--", *PLAY, "--out", "r")["jobs"] == [
        "7_0",
        "7_1",
        "7_2",
    ]
    script = (tmp_path / "selfrec-jobs" / "7_submission.sh").read_text()
    for option in (
        "array=0-2",
        "gpus-per-node=1",
        "mem=1536M",
        "time=60",
        "partition=gpu",
        "requeue",
    ):
        assert f"#SBATCH --{option}" in script
    assert sys.executable in script
    assert not any(b"sk-made-up" in path.read_bytes() for path in tmp_path.glob("selfrec-jobs/*"))


def test_a_job_that_submits_passes_on_none_of_its_own_variables(sbatch, tmp_path, monkeypatch):
    own = {"SLURM_JOB_ID": "5", "SLURM_MEM_PER_CPU": "9", "SRUN_CPUS_PER_TASK": "3", "RANK": "1"}
    for name, value in (own | {"SBATCH_ACCOUNT": "lab", "SLURM_CONF": "site.conf"}).items():
        monkeypatch.setenv(name, value)
    before, variables = dict(os.environ), "".join(f"${name}" for name in own)
    sbatch(f'echo "{variables}:$SBATCH_ACCOUNT:$SLURM_CONF" > seen; echo Submitted batch job 7')
    selfrec.submit(print, shards=2)
    assert (tmp_path / "seen").read_text() == ":lab:site.conf\n"
    assert dict(os.environ) == before


def test_what_slurm_says_when_it_refuses_is_passed_on(sbatch, cli):
    command = "submit", "--shards", 2, "--", *PLAY, "--out", "run"
    assert "Use --cluster local" in cli(*command, status=2)
    sbatch("echo invalid partition >&2; exit 1")
    assert "SLURM refused the jobs: invalid partition" in cli(*command, status=2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--shards 2 -- probe run", "Only `play`, `read` and `study`"),
        ("--shards 2 -- play", "Say which game"),
        ("--shards 2 -- play mirror --modle m --out r", "No such option: --modle"),
        ("--shards 2 -- read run a --model m --out r --shard 0/2", "Leave --shard out"),
        ("--shards 0 -- play mirror --model m --out r", "--shards cannot be 0"),
        ("--shards 2 --sbatch gpu -- play mirror --model m --out r", "OPTION=VALUE"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_queued(words, cause, cli, tmp_path):
    assert cause in cli("submit", "--cluster", "local", *words.split(), status=2)
    assert not list(tmp_path.iterdir())
