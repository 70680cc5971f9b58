"""What a study's worker must reserve, given the cluster's nodes."""

from typing import Any

from tuner.engine.arguments import gpus_needed
from tuner.study.document import PlacedError
from tuner.study.schema import Engine

Resources = dict[str, float]


def gpus_per_trial(engine: Engine, nodes: list[Resources]) -> int:
    if engine.gpus is not None:
        return engine.gpus
    return gpus_needed(engine.args) if any(node.get("GPU") for node in nodes) else 0


def reservation(gpus: int, accelerator: str | None, nodes: list[Resources], free: Resources) -> dict[str, Any]:
    """The actor's options. Ray would wait for ever on a request that no node can meet, so that is refused."""
    nodes = [node for node in nodes if node.get("CPU", 0) >= 1]
    if not nodes:
        raise PlacedError(("engine",), "no node of the Ray cluster has a CPU for trials; add a worker node")
    if not gpus:
        # Every node has one unit of a resource named after it, so whoever holds that has the node.
        names = [name for node in nodes for name in node if name.startswith("node:") and "__internal" not in name]
        return {"num_cpus": 1, "resources": {max(names, key=lambda name: free.get(name, 0) >= 1): 1}}
    if accelerator:
        kinds = sorted(
            {name.partition(":")[2] for node in nodes for name in node if name.startswith("accelerator_type:")}
        )
        if accelerator not in kinds:
            has = f"it has {', '.join(kinds)}" if kinds else "it reports no accelerator types; remove the key"
            raise PlacedError(("engine", "accelerator"), f"the cluster has no {accelerator}; {has}")
        nodes = [node for node in nodes if f"accelerator_type:{accelerator}" in node]
    most = int(max(node.get("GPU", 0) for node in nodes))
    if most < gpus:
        fix = "name a larger cluster with --ray-address, or lower it (0 runs on the CPU)"
        raise PlacedError(
            ("engine", "gpus"), f"a trial needs {gpus} on one node, and no node has more than {most}; {fix}"
        )
    return {"num_cpus": 1, "num_gpus": gpus, "accelerator_type": accelerator}
