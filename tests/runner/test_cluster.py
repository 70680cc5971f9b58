"""A study on a cluster that is already running."""

import os

import pytest

from tuner.runner.placement import gpus_per_trial, reservation
from tuner.study.document import PlacedError
from tuner.study.schema import Engine


def test_a_trial_gets_the_gpus_that_it_reserved(workspace, cluster):
    address, credentials = cluster
    workspace.env |= credentials
    engine = {"gpus": None, "accelerator": "H100", "args": ["-tp", "2"]}
    result = workspace.json("run", workspace.study(engine=engine), "--ray-address", address)
    assert (result["verdict"], result["setup"]["gpus"]) == ("enable", 2)
    (visible,) = {start["env"]["CUDA_VISIBLE_DEVICES"] for start in workspace.events("start")}
    assert len(visible.split(",")) == 2
    assert set(visible.split(",")) < {"4", "5", "6"}
    for start in workspace.events("start"):
        assert start["env"].get("OMP_NUM_THREADS") == os.environ.get("OMP_NUM_THREADS")
        assert start["nice"] == os.nice(0) or any("low priority" in warning for warning in result["warnings"])


def test_an_accelerator_that_the_cluster_lacks_is_refused(workspace, cluster):
    address, credentials = cluster
    workspace.env |= credentials
    study = workspace.study(engine={"gpus": 1, "accelerator": "A100"})
    assert (
        "the cluster has no A100; it has H100" in workspace.run("run", study, "--ray-address", address, status=2).stderr
    )


NODES = [
    {"node:__internal_head__": 1, "node:head": 1},
    {"CPU": 8, "node:a": 1, "GPU": 2, "accelerator_type:L4": 1},
    {"CPU": 8, "node:b": 1, "GPU": 8, "accelerator_type:H100": 1},
]


def test_a_cpu_trial_takes_a_whole_free_node():
    assert reservation(0, None, NODES, free={"node:head": 1, "node:b": 1})["resources"] == {"node:b": 1}


def test_gpus_must_fit_one_node_of_the_named_kind():
    assert reservation(4, None, NODES, {})["num_gpus"] == 4
    with pytest.raises(PlacedError, match="no node has more than 2"):
        reservation(4, "L4", NODES, {})


def test_gpus_default_to_what_the_arguments_need_where_there_are_any():
    engine = Engine(args=["--tensor_parallel_size=2", "-pp", "3"])
    assert (gpus_per_trial(engine, NODES), gpus_per_trial(engine, NODES[:1])) == (6, 0)
