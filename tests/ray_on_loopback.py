"""The `ray` command, for nodes on one machine.

The variable that keeps Ray on loopback also makes `ray start` refuse to join a cluster. This lifts only that refusal.
"""

from types import SimpleNamespace

from ray._private import ray_constants
from ray.scripts import scripts

if __name__ == "__main__":
    assert not ray_constants.ENABLE_RAY_CLUSTER, "without its variables, Ray would contact outside addresses"
    scripts.ray_constants = SimpleNamespace(**vars(ray_constants) | {"ENABLE_RAY_CLUSTER": True})
    scripts.main()
