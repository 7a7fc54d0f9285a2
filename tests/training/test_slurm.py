"""SLURM, as its variables and signals show it to a job."""

import os
import signal

import pytest
import torch

import covnet
from covnet import CovnetError
from covnet.inference.runtime import Runtime
from covnet.process import ranks
from covnet.training import Classifier
from covnet.training.launch import make_trainer
from tests.runs import TINY, metrics_of


@pytest.fixture
def job(tmp_path, monkeypatch):
    def submit(**variables):
        usual = {"JOB_ID": 42, "JOB_NAME": "ct", "PROCID": 0, "LOCALID": 0, "NNODES": 1}
        usual |= {"NODEID": 0}
        for name, value in (usual | variables).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    monkeypatch.chdir(tmp_path)
    return submit


def test_several_tasks_without_srun_do_not_wait_for_each_other(job, trained):
    job(NTASKS=2, NTASKS_PER_NODE=2)
    with pytest.raises(CovnetError, match="without srun"):
        covnet.train(TINY)
    assert covnet.evaluate(trained)["slice"] == metrics_of(trained)["slice"]
    assert metrics_of(covnet.train(TINY, overrides={"trainer.devices": 1}))["counts"]["slices"] == 9


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
@pytest.mark.parametrize("step", [{}, {"STEP_ID": 0, "STEP_NUM_TASKS": 1}])
def test_one_task_starts_a_process_for_each_device(step, job):
    job(NTASKS=1, **step)
    trainer = make_trainer({"accelerator": "cpu", "devices": 2})
    assert trainer.world_size == 2
    assert not trainer.strategy.cluster_environment.creates_processes_externally


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_sruns_tasks_are_the_devices(job):
    job(NTASKS=2, NTASKS_PER_NODE=2, STEP_ID=0, STEP_NUM_TASKS=2)
    trainer = make_trainer({"accelerator": "cpu"})
    assert trainer.world_size == 2
    assert trainer.strategy.cluster_environment.creates_processes_externally
    with pytest.raises(CovnetError, match="2 process"):
        make_trainer({"accelerator": "cpu", "devices": 1})


def test_a_tasks_cores_are_not_divided_again(job, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert ranks.cores(4) == 2
    job(NTASKS=4, STEP_ID=0, STEP_NUM_TASKS=4)
    assert ranks.cores(4) == 8


@pytest.mark.parametrize(
    ("array", "name"), [({}, "42"), ({"ARRAY_JOB_ID": 42, "ARRAY_TASK_ID": 4}, "42_4")]
)
def test_sigusr1_requeues_the_job_and_no_other(array, name, job, tmp_path, monkeypatch):
    job(NTASKS=1, **array)
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(Classifier, "on_train_end", lambda _: signal.raise_signal(signal.SIGUSR1))
    assert (covnet.train(TINY) / "metrics.json").exists()
    assert (tmp_path / "asked").read_text() == f"requeue {name}\n"


def test_a_gpu_without_kernels_gets_a_remedy(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_120", "compute_120"])
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(CovnetError, match=r"needs compute capability 7\.5.*CUDA 12\.6"):
        Runtime.choose()
